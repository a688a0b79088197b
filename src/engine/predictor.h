#pragma once

#include "engine/pace.h"
#include "engine/step.h"

namespace plancha::engine {

/// Guesses tokens with a model's own prediction layer.
///
/// That layer's keys lie in the sequence's pages beside the others. At a token's index are those of the token
/// and of the hidden state before it, so they depend on no later token and are shared as the page is. They
/// are made only while guessing, so the layer attends to the pages that have them and skips the rest.
class Predictor {
 public:
  static constexpr int kGuesses = 3;

  Predictor(models::Network& network, Runner& runner, PagePool& pool, const Pace& pace)
      : network_(network), layer_(*network.prediction), runner_(runner), pool_(pool), pace_(pace) {}

  static bool pays(const Sequence& sequence);
  /// Whether a slice's hidden states are worth reading back.
  static bool needs(const Slice& slice);
  /// Once a slice's tokens are committed. `hidden` has all the rows of its step.
  void observe(const Slice& slice, std::span<const float> hidden) const;
  /// With no step in flight.
  void guess(std::vector<Asker> askers);
  /// After a check of its guesses, in a step of this many sequences.
  void score(Sequence& sequence, int accepted, int sequences) const;

 private:
  /// The tokens that a sequence gives the layer next, and the hidden state before each.
  struct Feed {
    Asker asker;
    std::vector<int> pages;  // those that the layer sees
    int skipped = 0;         // tokens of the pages before `start` that it does not
    int first_page = 0;      // of the sequence's, that it writes to
    int start = 0;
    Tokens tokens;
    std::vector<float> hidden;
  };

  const std::vector<int>& own_pages(const Sequence& sequence) const;
  Feed first_feed(Asker asker);
  bool catch_up(Feed& feed);
  void add_span(Batch& batch, Feed& feed, int rows);
  void note_keys(const Feed& feed);
  Sampling narrowed(Sampling sampling) const;
  std::optional<StepResult> run(Batch batch);

  models::Network& network_;
  const models::Prediction& layer_;
  Runner& runner_;
  PagePool& pool_;
  const Pace& pace_;
};

}  // namespace plancha::engine
