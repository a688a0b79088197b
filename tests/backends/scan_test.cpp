#include "backends/harness.h"

// Scan, over several steps of each sequence's state.
namespace plancha::test {
namespace {

class Scans : public BackendTest {
 protected:
  struct Turn {
    int length, guesses = 0, accepted = 0;
  };

  void start(int sequences) {
    load();
    for (Runner* each : {runner.get(), reference.get()}) each->grow_cache(2 * sequences * state_pages());
    Pages pages(2 * sequences * state_pages());
    states.resize(sequences);
    for (auto& pair : states)
      for (std::vector<int>& state : pair)
        while (std::ssize(state) < state_pages()) state.push_back(pages.take());
    started.assign(sequences, false);
  }

  /// Each step has a turn for every sequence; one of no length sits the step out.
  void check_steps(const std::vector<std::vector<Turn>>& steps, double rounding = kFloatNoise) {
    for (const std::vector<Turn>& turns : steps) {
      std::vector<Span> spans;
      for (size_t i = 0; i < turns.size(); ++i) {
        if (turns[i].length == 0) continue;
        auto& [last, next] = states[i];
        spans.push_back({.length = turns[i].length,
                         .read_state = started[i] ? last : std::vector<int>(),
                         .write_state = next,
                         .guesses = turns[i].guesses,
                         .accepted = turns[i].accepted});
        std::swap(last, next);
        started[i] = true;
      }
      SCOPED_TRACE("step " + std::to_string(&turns - steps.data()));
      // The norm magnifies the error of a result whose terms cancel.
      check(sketch.batch(spans, wanted), rounding == kFloatNoise ? 8 * kFloatNoise : rounding);
    }
  }

  int state_pages() const { return runner->state_pages(); }

  std::vector<Value> wanted;
  std::vector<std::array<std::vector<int>, 2>> states;
  std::vector<bool> started;
};
PLANCHA_ON_EVERY_BACKEND(Scans);

TEST_P(Scans, ConvolutionsAndHeadsOverGuesses) {
  wanted = {sketch.scan({.taps = 3, .channels = 301}),
            sketch.scan({.taps = 4, .key_heads = 2, .value_heads = 6, .key_dim = 12, .value_dim = 21})};
  start(3);
  check_steps({{{45}, {1}, {0}},
               {{1}, {2}, {70, 5}},
               {{4, 3}, {6, 5}, {1, 0, 5}},
               {{4, 3, 2}, {1, 0, 0}, {0}},
               {{1, 0, 3}, {40}, {2, 1}}});
}

TEST_P(Scans, TiledHeadsOfFullSize) {
  wanted = {
      sketch.scan({.taps = 4, .key_heads = 2, .value_heads = 4, .key_dim = 128, .value_dim = 128}, true),
      sketch.scan({.taps = 2, .key_heads = 1, .value_heads = 1, .key_dim = 40, .value_dim = 70})};
  start(1);
  check_steps({{{23}}, {{1}}, {{3, 2}}, {{1, 0, 1}}});
  check_steps({{{100}}, {{1}}}, noise());  // tensor cores take this in f16
}

TEST_P(Scans, LongSpansAmongShortOnes) {
  wanted = {sketch.scan({.taps = 3, .key_heads = 2, .value_heads = 6, .key_dim = 44, .value_dim = 72})};
  start(3);
  check_steps({{{6, 5}, {64}, {33, 1}}, {{29, 5, 4}, {1}, {70, 0, 1}}, {{2, 0, 3}, {24, 2}, {1}}}, noise());
}

TEST_P(Scans, ValuesPastTheRangeOfHalves) {
  wanted = {sketch.scan({.taps = 3, .key_heads = 2, .value_heads = 6, .key_dim = 44, .value_dim = 72})};
  start(1);
  Batch batch = sketch.batch({{.length = 40}}, wanted);
  for (float& x : std::span(batch.inputs[0]).subspan(200, 300)) x *= 1e6F;
  check(batch, noise());
}

TEST_P(Scans, AStateThatIsReadStaysAsItWas) {
  wanted = {sketch.scan({.taps = 4, .key_heads = 2, .value_heads = 6, .key_dim = 12, .value_dim = 21})};
  start(1);
  check_steps({{{20}}});
  const Span fork{.length = 3, .read_state = states[0][0]};
  check(sketch.batch({fork, fork}, wanted), 8 * kFloatNoise);
  check_steps({{{1}}});
}

}  // namespace
}  // namespace plancha::test
