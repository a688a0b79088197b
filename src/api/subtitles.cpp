#include <cmath>

#include "api/transcription.h"
#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace plancha {
namespace {

std::string cue_time(double seconds, char point) {
  const int64_t thousandths = std::llround(seconds * 1000);
  return formatted("{:02}:{:02}:{:02}{}{:03}", thousandths / 3600000, thousandths / 60000 % 60,
                   thousandths / 1000 % 60, point, thousandths % 1000);
}

// A blank line would end a cue, an arrow start one, and a bracket open a tag. SRT has no escapes.
std::string cue_text(std::string_view spoken, std::string_view format) {
  std::string line(trimmed_text(spoken));
  std::ranges::replace_if(line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  using text::replace_all;
  if (format == "vtt")
    return replace_all(replace_all(replace_all(line, "&", "&amp;"), "<", "&lt;"), ">", "&gt;");
  return format == "srt" ? replace_all(replace_all(line, "-->", "--›"), "<", "‹") : line;
}

}  // namespace

std::string format_transcript(const Transcript& transcript, std::string_view format) {
  if (format != "txt" && format != "srt" && format != "vtt")
    fail(ErrorKind::kInvalidArgument, "the format must be txt, srt or vtt, not '{:.40}'", format);
  std::string file = format == "vtt" ? "WEBVTT\n\n" : "";
  const char point = format == "srt" ? ',' : '.';
  for (int number = 0; const Segment& segment : transcript.segments) {
    if (format == "srt") file += formatted("{}\n", ++number);
    if (format != "txt")
      file += formatted("{} --> {}\n", cue_time(segment.start, point), cue_time(segment.end, point));
    file += cue_text(segment.text, format) + (format == "txt" ? "\n" : "\n\n");
  }
  return file;
}

}  // namespace plancha
