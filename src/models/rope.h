#pragma once

#include <span>
#include <vector>

#include "checkpoint/config.h"

namespace plancha::models {

/// Rotary position embeddings, with the scaling that a config names. Frequencies and angles are float32,
/// as transformers' are, since at far positions their rounding shows.
class Rope {
 public:
  /// `trained` is max_position_embeddings.
  Rope(const Config& config, int head_dim, int trained);

  /// Divides each frequency, as a GGUF file's rope_freqs.weight asks.
  void divide(std::span<const float> divisors);
  /// All that the frequencies have been divided by.
  std::vector<float> divisors() const;
  int context() const { return context_; }
  /// Dynamic scaling: whether a pass over this many tokens changes the frequencies of them all.
  bool stretches(int length) const { return dynamic_factor_ > 0 && length > trained_; }

  /// Appends a row of Batch::rotations, for a pass that ends at `length`. Rows are kept for the next time.
  void append(std::vector<float>& rotations, int position, int length);

 private:
  std::vector<float> frequencies_of(double base) const;
  void scale_llama3(const Config& scaling, double factor, int original);
  void scale_yarn(const Config& scaling, double factor, int original);
  void compute(std::vector<float>& rotations, int position, std::span<const float> frequencies) const;

  int head_dim_, trained_, context_;
  double base_ = 0, dynamic_factor_ = 0;
  float magnitude_ = 1;
  std::vector<float> frequencies_;
  std::vector<float> table_;  // [positions so far, head_dim]
};

}  // namespace plancha::models
