#pragma once

#include "engine/jobs.h"

// Decoding that is steered from the caller's thread. Each token is a new job, which finds the tokens
// before it in the cache; so beams fork by sharing pages, and hold none between steps.
namespace plancha::engine {

/// Where each step's logits and scores go, if they are wanted; see Generated. As in transformers, rows that
/// have ended are then computed too.
struct Trace {
  std::vector<Matrix>*logits = nullptr, *scores = nullptr;
  explicit operator bool() const { return logits || scores; }
};

/// Greedy or sampled, with calls to `hooks` at each token. `tick` is called while it waits.
std::vector<Completion> generate_in_lockstep(Engine& engine, std::span<const Job> prompts, const Hooks& hooks,
                                             const std::function<void()>& tick, Trace trace = {});

/// An answer for each row, all false if there is no such hook.
std::vector<bool> ask_to_stop(const Hooks& hooks, std::span<const Tokens> generated, const Matrix& scores);

/// Beam search, as transformers does it.
class BeamSearch {
 public:
  BeamSearch(Engine& engine, std::vector<Job> prompts, Hooks hooks, Trace trace = {});

  bool done() const;
  void step(const std::function<void()>& tick);
  /// Rules::n for each prompt, best first.
  std::vector<Completion> results() const;
  /// Of each result, the row that each of its tokens was chosen from.
  std::vector<Tokens> beam_indices() const;

 private:
  struct Beam {
    Tokens tokens;  // new ones
    float score = 0;
    bool stopped = false;  // by an end token or the caller
    Tokens rows;           // that its tokens were chosen from
  };
  struct Search {
    Job prompt;
    std::vector<Beam> running = {{}}, finished;  // best first; none are running once it is over
    bool settled = false;                        // it runs on only for a trace
  };
  struct Extension {
    int beam;
    int32_t token;
    float score;
    float rank;  // the score, with noise when sampling
  };
  using Extensions = std::vector<std::vector<Extension>>;  // by search

  bool device_can_rank() const;
  Extensions rank_on_device(const std::function<void()>& tick);
  Extensions rank_on_host(const std::function<void()>& tick, Matrix& scores);
  std::vector<Tokens> rows(const std::vector<const std::vector<Beam>*>& groups, int each, int length) const;
  void keep(Search& search, std::vector<Beam> candidates) const;

  Engine& engine_;
  std::shared_ptr<const Rules> rules_;
  Hooks hooks_;
  Trace trace_;
  std::vector<Search> searches_;
  int width_;  // candidates kept at a step: enough that `beams` of them are not end tokens
  int steps_ = 0;
};

}  // namespace plancha::engine
