#pragma once

#include <limits>
#include <map>
#include <span>

#include "checkpoint/config.h"
#include "plan/batch.h"
#include "plancha/generation.h"

namespace plancha::engine {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

/// How tokens are chosen: a request's options, checked, with the model's defaults filled in.
struct Rules {
  Sampling filters;  // temperature, top-k, top-p, min-p and alternatives
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  size_t repetition_window = SIZE_MAX;
  int no_repeat_ngram_size = 0;
  std::map<int32_t, float> bias;
  Tokens end_tokens;
  int32_t pad_token = 0;
  int vocab_size = 0;
  std::optional<int> max_new_tokens;
  int min_new_tokens = 0;
  int max_length = 0, min_length = 0;  // with the prompt; from the model's files, 0 for none
  uint64_t seed = 0;
  int n = 1;
  bool logprobs = false;
  int beams = 1;
  float length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::kFalse;
  std::vector<Tokens> bad_words;  // those of one token are in `bias`
  bool sees_prompt = true;        // false if that is embeddings, which penalties and bans pass over

  /// Whether sampling() reads `history`, so that a step cannot be queued before the last has ended.
  bool need_history() const;
  bool ends_with(int32_t token) const;
  /// The length at which a sequence stops, prompt included.
  int length_limit(int prompt_length, int context) const;
  /// For token number `generated` of completion number `stream`. `history` is the prompt and those before.
  Sampling sampling(std::span<const int32_t> history, int prompt_length, int generated, int stream) const;
};

/// `defaults` is generation_config.json.
Rules make_rules(const GenerateOptions& options, const Config& defaults, int vocab_size);

/// What Sample does with them, for scores that the host holds.
void apply_adjustments(std::span<const Adjustment> adjustments, std::span<float> scores);

void log_softmax(std::span<float> scores);

/// A hash in which every bit of `state` and `value` reaches every bit.
constexpr uint64_t mix(uint64_t state, uint64_t value) {
  uint64_t bits = state + (value + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace plancha::engine
