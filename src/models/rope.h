#pragma once

#include <array>
#include <span>
#include <vector>

#include "checkpoint/config.h"

namespace plancha::models {

struct RopeOptions {
  /// Where kinds of layers differ: their key in rope_parameters, such as "sliding_attention".
  std::string_view layer_type;
  std::string_view theta_key = "rope_theta";  // as transformers 4 wrote it
  double theta = 1e4;
  bool scaled = true;    // whether transformers 4's rope_scaling is meant for these layers
  bool partial = false;  // whether the family reorders its rows for a partial_rotary_factor
};

/// In rope_parameters, for GGUF's rope.scaling.attn_factor: one more factor of the cosines and sines.
constexpr std::string_view kRopeGain = "gguf_attn_factor";

/// What transformers 5 has in rope_parameters, from either version's keys; with rope_type and rope_theta.
Config rope_parameters(const Config& config, const RopeOptions& options = {});

/// Rotary position embeddings, with the scaling that a config names. Frequencies and angles are float32,
/// as transformers' are, since at far positions their rounding shows.
class Rope {
 public:
  /// `trained` is max_position_embeddings.
  Rope(const Config& config, int head_dim, int trained, const RopeOptions& options = {});

  /// Divides each frequency, as a GGUF file's rope_freqs.weight asks.
  void divide(std::span<const float> divisors);
  /// All that the frequencies have been divided by.
  std::vector<float> divisors() const;
  /// Makes it a table for queries, which grow with the logarithm of their position.
  void grow_with_position(double rate) { growth_ = float(rate); }

  int context() const { return context_; }
  /// What the cosines and sines are multiplied by.
  float magnitude() const { return magnitude_; }
  /// Twice the pairs that turn. They are a head's first, and the others have a cosine of 1.
  int rotated() const { return rotated_; }
  /// Dynamic scaling: whether a pass over this many tokens changes the frequencies of them all.
  bool stretches(int length) const { return dynamic_factor_ > 0 && length > trained_; }
  /// LongRoPE: a pass over more tokens than this has other frequencies at every position. 0 for none.
  int switch_length() const { return long_.frequencies.empty() ? 0 : original_; }

  /// Appends a row of Batch::rotations, for a pass that ends at `length`. Rows are kept for the next time.
  void append(std::vector<float>& rotations, int position, int length);
  /// The same for a row with a position on each of three axes. `axes` has that of each pair that turns.
  void append(std::vector<float>& rotations, std::array<int, 3> position, std::span<const int> axes,
              int length);

 private:
  struct Table {
    std::vector<float> frequencies;
    std::vector<float> rows;  // [positions so far, head_dim]
  };

  std::vector<float> frequencies_of(double base) const;
  void scale_llama3(const Config& scaling, double factor);
  void scale_yarn(const Config& scaling, double factor);
  void scale_long(const Config& scaling, double factor);
  void compute(std::vector<float>& rotations, int position, std::span<const float> frequencies) const;

  int head_dim_, rotated_, trained_, original_, context_;
  double base_ = 0, dynamic_factor_ = 0;
  float magnitude_ = 1, growth_ = 0;
  Table usual_, long_;
};

}  // namespace plancha::models
