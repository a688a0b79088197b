#pragma once

#include <array>
#include <span>

#include "plancha/types.h"

namespace plancha::engine {

/// Guesses that a sequence goes on as it did after an earlier copy of its last tokens.
///
/// It scores its guess at every token, which is free, and offers guesses for checking only while matches
/// of that length have been coming true. No clock is read, so a seeded run takes the same steps each time.
class PromptLookup {
 public:
  /// Takes in the tokens that are new since the last call.
  void observe(std::span<const int32_t> tokens);
  /// Whether guess() would offer any.
  bool promising() const;
  Tokens guess(std::span<const int32_t> tokens, int most) const;

 private:
  static constexpr int kShortest = 2, kLongest = 12;  // of a match
  static constexpr int kSlots = 4096;

  static int grade(int length);
  void find_match(std::span<const int32_t> tokens);

  // Earlier places, by a hash of the two tokens before them. 0 is none.
  std::vector<int> latest_ = std::vector<int>(kSlots), previous_;
  int next_ = 0, length_ = 0;  // the match: the place of the token that followed it, and its length
  std::array<float, 5> chance_ = {0.3F, 0.45F, 0.55F, 0.7F, 0.9F};  // of a right guess, by grade
};

}  // namespace plancha::engine
