#pragma once

#include "plancha/model.h"

namespace plancha {

/// Inputs are random ids, so a model needs no vocabulary. Speculation and prefix reuse are off.
struct BenchOptions {
  int prompt = 512;      // tokens of each sequence; an encoder's longest text
  int new_tokens = 128;  // of each sequence
  int batch = 1;         // sequences at once; an encoder's texts
  int depth = 0;         // tokens that each sequence has in the cache before its prompt
  int shortest = 0;      // an encoder's shortest text, lengths being uniform; 0 for `prompt`
  int repeats = 3;       // after a warm-up; figures are medians
  bool profile = false;  // one more run, for the time by op
  ProgressCallback progress;
};

struct OpProfile {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
};

/// By the wall clock, with sampling and delivery. Rates are summed over the batch.
struct BenchResult {
  double prefill_tokens_per_s = 0;
  double decode_tokens_per_s = 0;  // of the tokens that follow the prompt; 0 for an encoder
  double texts_per_s = 0;          // of an encoder: from ids to pooled vectors on the host
  double bandwidth = 0;            // bytes a second that the device was measured to read
  double bandwidth_share = 0;      // the part of it that decoding's reads of weights and cache came to
  /// How many of a layer's experts a decode step read, on average. Only those count in the share.
  double experts_per_step = 0;
  /// For one sequence of a model with a prediction layer: three guesses and their check, in plain steps.
  double guessing_cost = 0;
  std::vector<OpProfile> prefill_profile, decode_profile;  // slowest first
};

BenchResult benchmark(const Model& model, const BenchOptions& options = {});

/// Times the kernels that the device could run this model with, and keeps the fastest for later loads.
/// Returns how many it chose, which is 0 on a device with nothing to choose.
int tune(const Model& model);

struct PerplexityOptions {
  int window = 512;                    // the tokens are cut into sequences of this length
  int skip = 0;                        // leading predictions of each window that do not count
  std::optional<int32_t> first_token;  // put at the start of each window, such as BOS
  std::optional<Model> reference;      // a model to compare with
  ProgressCallback progress;
};

struct Perplexity {
  double perplexity = 0;
  int64_t tokens = 0;  // that were predicted
  // With a reference:
  double reference_perplexity = 0;
  double mean_kl = 0;   // KL(reference || model), in nats
  double same_top = 0;  // the share of positions where both would pick the same token
};

Perplexity perplexity(const Model& model, std::span<const int32_t> tokens,
                      const PerplexityOptions& options = {});

}  // namespace plancha
