#pragma once

#include <span>
#include <vector>

#include "plancha/types.h"

namespace plancha::media {

/// A frame is this many samples of speech, and the next starts a hop later.
constexpr int kFrameSamples = 400, kHopSamples = 160;

/// Whisper's features: the logarithm of each frame's power, in bands that widen with pitch.
class MelFeatures {
 public:
  explicit MelFeatures(int bands);

  /// [frames, bands], of at most that many hops of samples, and then silence.
  Matrix operator()(std::span<const float> samples, int frames) const;

 private:
  struct Band {
    int first_bin = 0;
    std::vector<float> weights;
  };

  void write_frames(std::span<const float> samples, int first, Matrix& features) const;

  std::vector<Band> bands_;
  std::vector<float> cosines_, sines_;  // of a turn in kFrameSamples steps
};

}  // namespace plancha::media
