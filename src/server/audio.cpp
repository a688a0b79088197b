// OpenAI's transcriptions and translations.
#include <cmath>

#include "options/speech.h"
#include "server/endpoints.h"
#include "server/errors.h"
#include "server/output.h"
#include "server/unsupported.h"

namespace plancha::server {
namespace {

[[noreturn]] void refuse_part(const std::string& name, std::string_view complaint) {
  throw ApiError{400, "invalid_value", formatted("'{:.60}' {}", name, complaint), name.substr(0, 60)};
}

// Every value of a form is text. Numbers and flags are read as JSON.
void read_part(const FormPart& part, const Option& option) {
  if (auto* const* text = std::get_if<std::string*>(&option.value)) {
    **text = part.content;
  } else if (auto* const* optional = std::get_if<std::optional<std::string>*>(&option.value)) {
    **optional = part.content;
  } else {
    JsonText(lower_case(part.content), formatted("'{}'", part.name), 1).root(part.name).read(option);
  }
}

struct Upload {
  Upload(const Call& call, bool translates) {
    options.translate = translates;
    std::optional<std::string> model;
    OptionTable table = table_of(options);
    table.insert(table.end(), {{"model", &model}, {"response_format", &format}, {"stream", &streams}});
    for (FormPart& part : call.request.read_form()) {
      if (part.name.ends_with("[]")) part.name.resize(part.name.size() - 2);
      const auto option = std::ranges::find(table, part.name, &Option::name);
      if (option != table.end() && !option->is(Option::kNoField)) {
        if (!part.content.empty()) read_part(part, *option);
      } else if (part.name == "file") {
        if (file) refuse_part(part.name, "may be given only once");
        file = std::move(part.content);
      } else if (part.name == "timestamp_granularities") {
        if (part.content != "word" && part.content != "segment")
          refuse_part(part.name, "must be word or segment");
        options.word_timestamps |= part.content == "word";
      } else if (part.name != "user" && (part.name != "chunking_strategy" || part.content != "auto")) {
        refuse_part(part.name, "is not supported");
      }
    }
    if (!file) throw ApiError{400, "missing_required_parameter", "'file' is required", "file"};
    if (!has_word("json text srt vtt verbose_json", format))
      refuse_part("response_format", "must be json, text, srt, vtt or verbose_json");
    if (options.word_timestamps && format != "verbose_json")
      refuse_part("timestamp_granularities", "needs the response_format verbose_json");
    if (streams && format != "json" && format != "text")
      refuse_part("stream", "needs the response_format json or text");
    served = call.models.choose(model, "transcription", call.request.check_wanted);
    options.progress = [wanted = call.request.check_wanted](const Progress&) { wanted(); };
  }

  plancha::Transcript transcribe() const try {
    return std::get<Transcriber>(served->handle).transcribe(AudioBytes{*file, "the file"}, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kBadFile) throw;
    throw ApiError{400, "invalid_value", error.what(), "file"};
  }

  std::optional<std::string> file;
  TranscribeOptions options;
  std::string format = "json";
  bool streams = false;
  Lease served;
};

Json audio_usage(const plancha::Transcript& transcript) {
  return {{"type", "duration"}, {"seconds", int64_t(std::ceil(transcript.duration))}};
}

Json verbose_transcript(const plancha::Transcript& transcript, const TranscribeOptions& options) {
  constexpr int kFramesPerSecond = 100;
  const bool translates = options.translate == true;
  Json answer{{"task", translates ? "translate" : "transcribe"},
              {"language", language_name(translates ? "en" : transcript.language)},
              {"duration", transcript.duration},
              {"text", transcript.text},
              {"usage", audio_usage(transcript)}};
  Json segments = Json::array(), words = Json::array();
  for (const Segment& segment : transcript.segments) {
    segments.push_back({{"id", segments.size()},
                        {"seek", std::llround(segment.window_start * kFramesPerSecond)},
                        {"start", segment.start},
                        {"end", segment.end},
                        {"text", segment.text},
                        {"tokens", segment.tokens},
                        {"temperature", segment.temperature},
                        {"avg_logprob", segment.avg_logprob},
                        {"compression_ratio", segment.compression_ratio},
                        {"no_speech_prob", segment.no_speech_prob}});
    for (const Word& word : segment.words)
      words.push_back({{"word", word.word}, {"start", word.start}, {"end", word.end}});
  }
  answer["segments"] = std::move(segments);
  if (options.word_timestamps) answer["words"] = std::move(words);
  return answer;
}

Response stream_transcript(const std::shared_ptr<Upload>& upload) {
  const auto write = [upload](const Send& send) {
    bool first = true;
    upload->options.on_segment = [&](size_t, const Segment& segment) {
      const size_t start = std::exchange(first, false) ? segment.text.find_first_not_of(' ') : 0;
      send(event(dump({{"type", "transcript.text.delta"}, {"delta", segment.text.substr(start)}})));
    };
    const plancha::Transcript transcript = upload->transcribe();
    send(event(dump({{"type", "transcript.text.done"}, {"text", transcript.text}})));
  };
  return {.content_type = "text/event-stream", .stream = write, .last_event = [](const ApiError& error) {
            return event(error_response(error).body);
          }};
}

Response answer_audio(const Call& call, bool translates) {
  const auto upload = std::make_shared<Upload>(call, translates);
  if (upload->streams) return stream_transcript(upload);
  const plancha::Transcript transcript = upload->transcribe();
  const std::string& format = upload->format;
  if (format == "json")
    return {.body = dump({{"text", transcript.text}, {"usage", audio_usage(transcript)}})};
  if (format == "verbose_json") return {.body = dump(verbose_transcript(transcript, upload->options))};
  return {.body = format == "text" ? transcript.text + "\n" : format_transcript(transcript, format),
          .content_type = "text/plain; charset=utf-8"};
}

}  // namespace

Response audio_transcriptions(const Call& call) { return answer_audio(call, false); }
Response audio_translations(const Call& call) { return answer_audio(call, true); }

}  // namespace plancha::server
