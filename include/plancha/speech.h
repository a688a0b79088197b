#pragma once

#include <variant>

#include "plancha/error.h"
#include "plancha/model.h"
#include "plancha/tokenizer.h"

// Speech to text. Times are in seconds from a recording's start.
namespace plancha {

/// WAV, FLAC, MP3 or Ogg; with an ffmpeg on PATH also M4A, WebM, videos and the like.
struct AudioFile {
  std::string path;
};
/// What such a file holds.
struct AudioBytes {
  std::string_view bytes;
  std::string name = "the audio";  // for errors
};
/// One channel, from -1 to 1.
struct AudioSamples {
  std::span<const float> values;
  int sampling_rate = 16000;
};
using Audio = std::variant<AudioFile, AudioBytes, AudioSamples>;

struct Word {
  std::string word;  // with its punctuation
  double start = 0, end = 0;
};

/// A sentence or so.
struct Segment {
  double start = 0, end = 0;
  std::string text;  // with the space that parts it from the one before
  Tokens tokens;
  std::vector<Word> words;  // if asked for
  // Of the window that it is from:
  double window_start = 0;
  float temperature = 0, avg_logprob = 0, compression_ratio = 0, no_speech_prob = 0;
};

struct Transcript {
  std::string text;
  std::string language;  // that is spoken, such as "en"; empty if none was given and nothing is said
  double duration = 0;
  std::vector<Segment> segments;
};

struct TranscribeOptions {
  std::optional<std::string> language;  // a code or an English name; by default detected
  std::optional<bool> translate;        // into English
  std::string prompt;                   // text that each window seems to follow, such as names to spell so
  bool word_timestamps = false;
  float temperature = 0;  // of a window's first attempt
  /// Whether a window whose text compresses better than the first threshold, or is less likely than the
  /// second, is tried again at higher temperatures.
  bool fallback = true;
  float compression_ratio_threshold = 2.4F, logprob_threshold = -1;
  float no_speech_threshold = 0.6F;  // an unlikely window is silent if the model is so sure of that
  std::optional<uint64_t> seed;      // by default 0, so that a run repeats

  // These are called on the caller's thread, with a recording's index.
  ProgressCallback progress;
  std::function<void(size_t, const Segment&)> on_segment;
  std::function<void(size_t, const Transcript&)> on_transcript;
  /// With this, a recording that fails has an empty transcript, and the others go on.
  std::function<void(size_t, const Error&)> on_error;
};

/// "txt", "srt" or "vtt": the text of such a file.
std::string format_transcript(const Transcript& transcript, std::string_view format);

/// "english" for "en". Empty for an unknown code.
std::string_view language_name(std::string_view code);

/// Whisper. It reads a recording a window at a time, and batches the windows of all recordings and calls.
class Transcriber {
 public:
  explicit Transcriber(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  Tokenizer tokenizer() const;
  Transcript transcribe(const Audio& audio, const TranscribeOptions& options = {}) const;
  std::vector<Transcript> transcribe(std::span<const Audio> audios,
                                     const TranscribeOptions& options = {}) const;
  /// The log-mel features of the first window, a row a frame, which Model::forward takes as embeddings.
  Matrix features(const Audio& audio) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha
