#pragma once

#include <memory>
#include <span>

#include "plancha/speech.h"

namespace plancha::media {

constexpr int kSpeechRate = 16000;
constexpr int kMostAudioHours = 12;

/// A recording as one channel at kSpeechRate, decoded as it is read. What is wrong with it throws kBadFile.
class AudioReader {
 public:
  explicit AudioReader(const Audio& audio);
  ~AudioReader();

  /// Returns how many it filled: all, unless the recording has ended.
  size_t read(std::span<float> samples);
  /// As its header has it; 0 if unknown.
  double stated_seconds() const;

  class Decoder;

 private:
  bool decode_more();

  std::string name_;
  std::unique_ptr<Decoder> decoder_;
  std::shared_ptr<void> resampler_;  // unless the rate is right
  std::vector<float> decoded_;
  std::span<const float> unused_;  // of those
  int64_t count_ = 0;              // of all that were decoded
  bool ended_ = false;
};

/// How much smaller zlib makes a text: Whisper's measure of a window that repeats itself.
float compression_ratio(std::string_view text);

}  // namespace plancha::media
