#include "api/transcription.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/frames.h"
#include "engine/jobs.h"
#include "media/alignment.h"
#include "media/audio.h"
#include "options/speech.h"
#include "text/tokenizer/unicode.h"

namespace plancha {
namespace {

using engine::Job;

// Timestamps count the encoder's rows.
constexpr int kRowSamples = models::Hearing::kFramesPerRow * media::kHopSamples;
constexpr float kFallbackStep = 0.2F, kHottestFallback = 1.001F;
// Models invent words for digital silence, and some are sure of them. This is six steps of 16 bits.
constexpr float kSilentPeak = 2e-4F;
constexpr std::string_view kUnspacedLanguages[] = {"ja", "lo", "my", "th", "yue", "zh"};

double seconds_of(int64_t samples) { return double(samples) / media::kSpeechRate; }

// As hiss or hum is: no tenth of a second stands out, as syllables would.
bool is_steady(std::span<const float> samples) {
  constexpr size_t kBlock = media::kSpeechRate / 10, kFewestBlocks = 10;
  constexpr double kMostRise = 1.2;
  std::vector<double> energies;
  for (; samples.size() >= kBlock; samples = samples.subspan(kBlock))
    energies.push_back(std::inner_product(samples.begin(), samples.begin() + kBlock, samples.begin(), 0.0));
  std::ranges::sort(energies);
  return energies.size() >= kFewestBlocks && energies.back() < kMostRise * energies[energies.size() / 2];
}

struct Attempt {
  Tokens lead, said;  // the second has no end token
  bool ended = false;
  Segment scores;
};

// Tokens [first, last) of an attempt, between two rows of its window.
struct Passage {
  int first, last;
  int start, end;
};

class Recording {
 public:
  Recording(const SpeechCall& call, const std::function<void()>& tick)
      : call_(call), model_(call.model), options_(call.options), tick_(tick) {
    transcript.language = call.language;
  }

  /// Adds the segments of a window that starts at this sample. Returns how many samples they account for.
  size_t hear(std::span<const float> samples, int64_t offset) {
    if (std::ranges::all_of(samples, [](float it) { return std::abs(it) < kSilentPeak; }))
      return samples.size();
    offset_ = offset, length_ = int(samples.size());
    window_ = engine::hearing_job(model_.hearing, model_.mel(samples, model_.hearing.frames()));
    // First, since a window that is in the cache is not encoded again.
    const Matrix keys = options_.word_timestamps ? read_keys() : Matrix();
    std::string language = transcript.language;
    const std::optional<Attempt> best = best_attempt(samples, language);
    if (!best) return samples.size();

    auto [passages, rows] = divide(best->said);
    std::vector<int> ends = options_.word_timestamps ? align(*best, keys) : std::vector<int>();
    if (samples.size() == model_.window_samples() && passages.back().end > safe_rows())
      rows = leave_cut_speech(*best, passages, ends);
    for (const Passage& passage : passages) add_segment(*best, passage, ends, language);
    return std::min(samples.size(), size_t(rows) * kRowSamples);
  }

  Transcript transcript;

 private:
  bool is_time(int32_t token) const { return token >= model_.vocabulary.first_time; }
  bool is_text(int32_t token) const { return token < model_.vocabulary.end; }
  double time_of(int row) const { return seconds_of(offset_ + std::min(row * kRowSamples, length_)); }
  int safe_rows() const { return heard_rows() - heard_rows() / 60; }  // all but the last half second
  int heard_rows() const { return ceil_div(length_, kRowSamples); }

  Tokens text_tokens(std::span<const int32_t> tokens) const {
    Tokens text;
    std::ranges::copy_if(tokens, std::back_inserter(text), [&](int32_t token) { return is_text(token); });
    return text;
  }

  engine::Ticket submit(Job job) const {
    job.prompt_length = int(job.tokens.size());
    return model_.engine.submit({std::move(job)}, &call_.share);
  }

  // From the decoder's token `first` on or, with no tokens, from the encoder.
  std::vector<Matrix> read(Tokens tokens, std::vector<Value> values, int first = 0) const {
    Job job = window_;
    job.tokens = std::move(tokens);
    job.readout = {std::move(values), first, Output{first}};
    return std::move(engine::read_values(submit(std::move(job)), tick_).front());
  }

  Matrix read_keys() const { return std::move(read({}, {model_.hearing.keys}).front()); }

  std::vector<engine::Event> dictate(Tokens start, int limit, const std::string& language,
                                     float temperature) const {
    Job job = window_;
    job.tokens = std::move(start);
    job.length_limit = limit;
    job.rules = std::make_shared<const engine::Rules>(
        engine::Rules{.filters = {.temperature = temperature < 1e-6F ? 0 : temperature},
                      .end_tokens = {model_.vocabulary.end},
                      .seed = engine::mix(options_.seed.value_or(0), offset_)});
    job.stream = int(temperature / kFallbackStep + 0.5F);
    job.dictation =
        std::make_shared<const engine::Dictation>(model_.vocabulary.dictation(language, options_.translate));
    return submit(std::move(job)).collect(tick_);
  }

  // Fills in an empty language.
  Attempt attempt(std::string& language, float temperature) const {
    const SpeechVocabulary& vocabulary = model_.vocabulary;
    if (language.empty() && call_.start.size() > 1)  // a prompt would sway the choice
      language = vocabulary.language_of(dictate({vocabulary.start}, 2, "", 0)[0].choice.chosen.token);
    const auto events = dictate(call_.start, model_.engine.context(), language, temperature);
    Attempt result{.ended = events.back().finish == FinishReason::kStop};
    double sum = 0;
    for (const engine::Event& event : events) {
      const auto [token, log_probability] = event.choice.chosen;
      const bool leads = result.said.empty() && !is_time(token);
      if (!leads) sum += log_probability;
      if (token != vocabulary.end) (leads ? result.lead : result.said).push_back(token);
    }
    if (language.empty()) language = vocabulary.language_of(result.lead.front());
    Segment& scores = result.scores;
    scores.window_start = seconds_of(offset_);
    scores.temperature = temperature;
    scores.avg_logprob = float(sum / double(events.size() - result.lead.size()));
    scores.compression_ratio =
        media::compression_ratio(trimmed_text(model_.tokenizer->decode(text_tokens(result.said))));
    for (const auto [token, log_probability] : events.front().choice.alternatives)
      if (token == vocabulary.no_speech) scores.no_speech_prob = std::exp(log_probability);
    return result;
  }

  // Empty if nothing is said. If none is good, the likeliest of those that loop least: speech may truly
  // repeat itself, but then the model comes to an end.
  std::optional<Attempt> best_attempt(std::span<const float> samples, std::string& language) const {
    const auto loops = [&](const Attempt& it) {
      return it.scores.compression_ratio > options_.compression_ratio_threshold;
    };
    std::vector<Attempt> failed;
    for (float temperature = options_.temperature; failed.empty() || temperature < kHottestFallback;
         temperature = options_.temperature + kFallbackStep * float(failed.size())) {
      Attempt tried = attempt(language, temperature);
      const bool unlikely = tried.scores.avg_logprob < options_.logprob_threshold;
      if (tried.scores.no_speech_prob > options_.no_speech_threshold && (unlikely || is_steady(samples)))
        return std::nullopt;
      if (!options_.fallback || (!unlikely && !loops(tried))) return tried;
      failed.push_back(std::move(tried));
    }
    const Attempt& best = *std::ranges::max_element(failed, {}, [&](const Attempt& it) {
      return std::tuple(!loops(it), it.ended, it.scores.avg_logprob);
    });
    return loops(best) && !best.ended ? std::nullopt : std::optional(best);
  }

  // With the rows that are done. What follows the last pair of timestamps is left for the next window, unless
  // a lone one closes it.
  std::pair<std::vector<Passage>, int> divide(const Tokens& said) const {
    std::vector<Passage> passages;
    const int count = int(said.size()), first_time = model_.vocabulary.first_time;
    for (int first = 0, last = 0; first < count && is_time(said[first]); first = last + 1) {
      for (last = first + 1; last < count && !is_time(said[last]);) ++last;
      if (last == count && !passages.empty()) return {passages, passages.back().end};
      passages.push_back(
          {first + 1, last, said[first] - first_time, last < count ? said[last] - first_time : heard_rows()});
    }
    return {passages, heard_rows()};
  }

  // Speech runs up to the window's end, which may cut a word. Leaves the last passage to the next window or,
  // if there is no other, its last words. Returns the rows that are then done.
  int leave_cut_speech(const Attempt& attempt, std::vector<Passage>& passages, std::vector<int>& ends) const {
    if (passages.size() > 1) {
      passages.pop_back();
      return passages.back().end;
    }
    if (model_.hearing.heads.empty()) return heard_rows();
    if (ends.empty()) ends = align(attempt, read_keys());
    Passage& passage = passages.back();
    for (int i = passage.last - 1; i > passage.first && ends[i - 1] > heard_rows() / 2; --i) {
      if (ends[i - 1] > safe_rows() || !model_.tokenizer->token_bytes(attempt.said[i]).starts_with(' '))
        continue;
      passage.last = i;
      return passage.end = std::max(ends[i - 1], passage.start);
    }
    return heard_rows();
  }

  // The row at which each token ends, which is where the model looks for the next.
  std::vector<int> align(const Attempt& attempt, const Matrix& keys) const {
    const std::vector<models::Hearing::Head>& heads = model_.hearing.heads;
    Tokens tokens = call_.start;
    tokens.insert(tokens.end(), attempt.lead.begin(), attempt.lead.end());
    const auto first = int(tokens.size());
    tokens.insert(tokens.end(), attempt.said.begin(), attempt.said.end());
    std::vector<Value> layers;
    for (const auto& head : heads) layers.push_back(head.queries);
    const std::vector<Matrix> values = read(std::move(tokens), std::move(layers), first);
    Matrix queries{values.front().rows, keys.columns};
    for (int64_t row = 0; row < queries.rows; ++row)
      for (size_t i = 0; i < heads.size(); ++i)
        std::ranges::copy(values[i].row(row).subspan(heads[i].first_column, keys.columns / heads.size()),
                          std::back_inserter(queries.values));
    return media::align_tokens(queries, keys, int(heads.size()), std::max(length_ / kRowSamples, 1),
                               model_.filter_width);
  }

  // Spaces part words or, in languages that have none, each token of whole characters is one.
  std::vector<Word> words_of(const Tokens& said, const Passage& passage, const std::vector<int>& ends,
                             bool spaced) const {
    std::vector<Word> words;
    Tokens tokens;
    std::string bytes;
    for (int i = passage.first; i < passage.last; ++i) {
      if (!is_text(said[i])) continue;
      const std::string piece = model_.tokenizer->token_bytes(said[i]);
      size_t at = 0;
      const bool marks =
          !piece.empty() && text::is_utf8(piece) && text::is_punctuation(text::next_character(piece, at));
      const bool parts = piece.starts_with(' ') || (!spaced && !marks && text::is_utf8(bytes));
      if (words.empty() || (parts && !words.back().word.empty())) {
        words.push_back({.start = time_of(ends[i - 1])});
        tokens.clear(), bytes.clear();
      }
      tokens.push_back(said[i]), bytes += piece;
      words.back().word = trimmed_text(model_.tokenizer->decode(tokens));
      words.back().end = time_of(ends[i]);
    }
    std::erase_if(words, [](const Word& word) { return word.word.empty(); });
    return words;
  }

  void add_segment(const Attempt& attempt, const Passage& passage, const std::vector<int>& ends,
                   const std::string& language) {
    Segment segment = attempt.scores;
    segment.tokens =
        text_tokens(std::span(attempt.said).subspan(passage.first, passage.last - passage.first));
    segment.text = model_.tokenizer->decode(segment.tokens);
    if (trimmed_text(segment.text).empty() || passage.start >= heard_rows()) return;
    segment.start = time_of(passage.start), segment.end = time_of(passage.end);
    if (options_.word_timestamps)
      segment.words =
          words_of(attempt.said, passage, ends,
                   options_.translate == true || !std::ranges::contains(kUnspacedLanguages, language));
    transcript.language = language;  // so a silent start settles nothing
    transcript.text += segment.text;
    transcript.segments.push_back(std::move(segment));
  }

  const SpeechCall& call_;
  const SpeechModel& model_;
  const TranscribeOptions& options_;
  const std::function<void()>& tick_;
  // The window in hand.
  Job window_;
  int64_t offset_ = 0;
  int length_ = 0;
};

Tokens decoder_start(const SpeechModel& model, std::string_view prompt) {
  constexpr int kLeastContext = 8;
  const int context = model.engine.context();
  if (context < kLeastContext)
    fail(ErrorKind::kInvalidArgument, "a context of {} tokens has no room for a transcript", context);
  if (!text::is_utf8(prompt)) fail(ErrorKind::kInvalidArgument, "the prompt is not UTF-8");
  if ((prompt = trimmed_text(prompt)).empty()) return {model.vocabulary.start};
  Tokens tokens = model.tokenizer
                      ->encode(model.tokenizer->quote(formatted(" {}", prompt)),
                               {.add_special_tokens = false, .quoted = true})
                      .ids;
  std::erase_if(tokens, [&](int32_t token) { return token >= model.vocabulary.end; });  // timestamps
  // As in training, the last half of the context's worth.
  tokens.erase(tokens.begin(), tokens.end() - std::min<ptrdiff_t>(std::ssize(tokens), context / 2 - 1));
  tokens.insert(tokens.begin(), model.vocabulary.previous);
  tokens.push_back(model.vocabulary.start);
  return tokens;
}

}  // namespace

std::string_view trimmed_text(std::string_view text) {
  text.remove_prefix(text::leading_space(text));
  text.remove_suffix(text::trailing_space(text));
  return text;
}

SpeechModel::SpeechModel(TextModel loaded)
    : TextModel(std::move(loaded)),
      engine(*model.loaded()->engine),
      hearing(*engine.network().hearing),
      vocabulary(*tokenizer, model.loaded()->generation, engine.network().vocab_size),
      mel(hearing.bands) {
  const Config config = Config::parse(model.info().config, model.info().name);
  filter_width = config.get<int>("median_filter_width", 7);
  if (filter_width % 2 != 1 || filter_width > 101)
    config.refuse("median_filter_width", "must be odd, from 1 to 101");
}

SpeechCall::SpeechCall(const SpeechModel& speech, const TranscribeOptions& given)
    : model(speech),
      options(given),
      language(model.vocabulary.spoken(options.language)),
      start(decoder_start(model, options.prompt)),
      share((model.engine.check_queue(), model.engine.submit({}))) {
  TranscribeOptions copy = options;
  check_limits(table_of(copy));
  model.vocabulary.dictation(language, options.translate);
  if (options.word_timestamps && model.hearing.heads.empty())
    fail(ErrorKind::kUnsupported,
         "word times need alignment_heads that fit the model in its generation_config.json");
}

Transcript transcribe_recording(const SpeechCall& call, const Audio& audio, const WindowCallback& on_window,
                                const std::function<void()>& tick) {
  media::AudioReader reader(audio);
  Recording recording(call, tick);
  Transcript& transcript = recording.transcript;
  std::vector<float> samples(call.model.window_samples());
  int64_t offset = 0;
  for (size_t held = 0; (held += reader.read(std::span(samples).subspan(held))) > 0; tick()) {
    const size_t earlier = transcript.segments.size();
    const size_t done = recording.hear(std::span(samples).first(held), offset);
    std::shift_left(samples.begin(), samples.begin() + ptrdiff_t(held), ptrdiff_t(done));
    held -= done, offset += int64_t(done);
    on_window(std::span(transcript.segments).subspan(earlier), seconds_of(offset), reader.stated_seconds());
  }
  transcript.duration = seconds_of(offset);
  transcript.text = std::string(trimmed_text(transcript.text));
  return std::move(transcript);
}

}  // namespace plancha
