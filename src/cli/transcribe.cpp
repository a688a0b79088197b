#include <filesystem>
#include <iostream>
#include <map>

#include "base/error.h"
#include "base/os.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace plancha::cli {
namespace {

Json transcript_json(const std::string& file, const Transcript& transcript, bool with_words) {
  Json segments = Json::array();
  for (const Segment& segment : transcript.segments) {
    Json& entry =
        segments.emplace_back(Json{{"start", segment.start}, {"end", segment.end}, {"text", segment.text}});
    if (with_words) entry["words"] = Json::array();
    for (const Word& word : segment.words)
      entry["words"].push_back({{"word", word.word}, {"start", word.start}, {"end", word.end}});
  }
  return {{"file", file},
          {"text", transcript.text},
          {"language", transcript.language},
          {"duration", transcript.duration},
          {"segments", std::move(segments)}};
}

// Empty for standard output.
std::vector<std::filesystem::path> transcript_paths(const Arguments& arguments) {
  std::vector<std::filesystem::path> paths;
  if (arguments.output.empty()) {
    if (arguments.texts.size() > 1 && arguments.format != "txt")
      fail(ErrorKind::kInvalidArgument, "subtitles for several files need --output-dir");
    return paths;
  }
  std::map<std::filesystem::path, std::string> sources;
  for (const std::string& file : arguments.texts) {
    std::filesystem::path name = std::filesystem::path(file == "-" ? "stdin" : file).filename();
    paths.push_back(arguments.output / name.replace_extension(arguments.json ? "json" : arguments.format));
    if (const auto [other, fresh] = sources.emplace(paths.back(), file); !fresh)
      fail(ErrorKind::kInvalidArgument, "{} and {} would both be written to {}", other->second, file,
           paths.back().string());
  }
  std::filesystem::create_directories(arguments.output);
  return paths;
}

// Each is opened once before the model loads, so that a slip costs no download.
std::vector<Audio> recordings_of(const std::vector<std::string>& files, std::string& piped) {
  if (std::ranges::contains(files, "-")) piped.assign(std::istreambuf_iterator<char>(std::cin), {});
  std::vector<Audio> audios;
  for (const std::string& file : files)
    audios.push_back(file == "-" ? Audio(AudioBytes{piped, "standard input"})
                                 : Audio(AudioFile{InputFile(file).path().string()}));
  return audios;
}

}  // namespace

void run_transcribe(const Arguments& arguments) {
  const std::vector<std::string>& files = arguments.texts;
  TranscribeOptions options = arguments.transcribe;
  if (options.word_timestamps && !arguments.json)
    fail(ErrorKind::kInvalidArgument, "--word-timestamps needs --json");
  std::string piped;
  const std::vector<Audio> audios = recordings_of(files, piped);
  const std::vector<std::filesystem::path> paths = transcript_paths(arguments);
  const Transcriber transcriber(arguments.model, arguments.load);
  note_device(transcriber.model());

  // Standard output has them in order.
  std::map<size_t, std::string> waiting;
  size_t printed = 0, failures = 0;
  const auto print = [&](size_t index, std::string text) {
    waiting[index] = std::move(text);
    for (; waiting.contains(printed); ++printed) write_result(waiting.extract(printed).mapped());
  };
  options.progress = show_progress;
  if (files.size() == 1 && paths.empty() && !arguments.json && arguments.format == "txt") {
    options.on_segment = [](size_t, const Segment& segment) {
      write_result(format_transcript({.segments = {segment}}, "txt"));
    };
  } else {
    options.on_transcript = [&](size_t index, const Transcript& transcript) {
      const std::string text =
          arguments.json ? json_line(transcript_json(files[index], transcript, options.word_timestamps))
                         : format_transcript(transcript, arguments.format);
      const bool titled = files.size() > 1 && !arguments.json;
      if (paths.empty())
        return print(index, titled ? formatted("==> {} <==\n{}", printable(files[index]), text) : text);
      AtomicFile file(paths[index]);
      file.write(text);
      file.commit();
    };
  }
  if (files.size() > 1) {
    options.on_error = [&](size_t index, const Error& error) {
      ++failures;
      note(formatted("skipping {}: {}", files[index], error.what()));
      print(index, "");
    };
  }
  transcriber.transcribe(audios, options);
  if (failures > 0) fail(ErrorKind::kBadFile, "{} of {} files failed", failures, files.size());
}

}  // namespace plancha::cli
