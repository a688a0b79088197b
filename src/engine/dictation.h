#pragma once

#include "engine/rules.h"

namespace plancha::engine {

/// Whisper's rules for what may follow what. After the `lead`, text lies between pairs of timestamps that
/// never fall, and a timestamp is due whenever all of them together are likelier than any other token.
///
/// To tell that, a step samples one row three times: among all that may follow, among the text, and among the
/// timestamps. A step that is queued ahead takes the first sample for its token and expects the usual kind,
/// so it has to run again about once a segment.
struct Dictation {
  static constexpr int kSamplings = 3;

  std::vector<Tokens> lead;  // the choices at each of the first places: the language, and then the task
  int32_t end_of_text = 0, first_time = 0;
  int opening_times = 0;          // how many timestamps a window may start with
  std::vector<uint32_t> allowed;  // as in Sampling: all but the suppressed

  /// For the token after those `said` and, if the step is `ahead`, after one more that is yet unseen.
  std::vector<Sampling> samplings(std::span<const int32_t> said, bool ahead, const Sampling& plain) const;
  /// From their results. The first token's alternatives are the model's own, with nothing ruled out.
  Choice choose(std::span<const int32_t> said, std::span<const Choice> choices) const;
  /// Whether the samplings that were made before the last token was seen are right.
  bool foresaw(std::span<const int32_t> said) const;
};

}  // namespace plancha::engine
