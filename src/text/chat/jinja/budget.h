#pragma once

#include <cstddef>
#include <cstdint>

// Templates come from strangers, so all that one does is counted.
namespace plancha::jinja {

constexpr int64_t kMaxSteps = 20'000'000;  // a step is one expression, one element, or 64 bytes of text
constexpr int64_t kMaxMemory = 256 << 20;  // of the values alive at one time
constexpr size_t kMaxText = 32 << 20;      // of one string, and so of the output
constexpr int kMaxValueDepth = 64;         // lists and dicts inside each other
constexpr int kMaxDepth = 400;             // expressions, blocks and macro calls inside each other

/// Limits what this thread spends and holds while it lives.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

void spend(size_t steps);
inline void spend_bytes(size_t bytes) { spend(bytes / 64); }
void check_text_size(size_t bytes);

/// Counts as memory in use while it lives.
class Holding {
 public:
  explicit Holding(size_t bytes = 0) { grow_to(bytes); }
  ~Holding();
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  void grow_to(size_t bytes);

 private:
  int64_t bytes_ = 0;
};

/// One level of recursion.
class Nesting {
 public:
  /// `cost` is larger where a level takes more of the stack.
  explicit Nesting(int cost = 1);
  ~Nesting();
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;

 private:
  int cost_;
};

}  // namespace plancha::jinja
