#pragma once

#include <cstdint>
#include <vector>

#include "plan/ops.h"

// What goes into one step of a plan, and what comes out. Back ends trust a Batch: the engine checks it.
namespace plancha {

/// Consecutive tokens of one sequence. Spans lie one after the other in a batch's rows.
struct Span {
  int start = 0;  // tokens already in the cache: row i of the span has cache index start + i
  int length = 0;
  /// For each cache group: index i is in its [i / kPageTokens]. A page that the group's window has left may
  /// be -1.
  std::vector<std::vector<int>> pages;
  /// For cross-attention, whose layers are in one group: the encoded sequence.
  std::vector<int> source_pages;
  int source_length = 0;
  /// Cache indices [first, end) whose rows see each other, as an image's do. In order, and within the span.
  struct Block {
    int first, end;
  };
  std::vector<Block> blocks;

  /// For a program with state layers: Runner::state_pages() pages each, and never the same ones, so that a
  /// step can run again. With none to read, the sequence starts here; with none to write, nothing is kept.
  std::vector<int> read_state, write_state;
  /// The last rows, at most kMaxStateGuesses and not all, which the written state holds undecided.
  int guesses = 0;
  /// How many of the read state's undecided rows, from the first on, turned out to precede this span.
  int accepted = 0;

  /// The end of the block that an index lies in, or 0.
  int block_end(int index) const {
    for (const auto [first, end] : blocks)
      if (index >= first && index < end) return end;
    return 0;
  }
};

/// The token rows that Select pools into one row.
struct Output {
  int first_row = 0;
  int rows = 1;
};

/// logit = (logit < 0 ? logit * penalty : logit / penalty) + bias. A bias of -infinity bans the token.
struct Adjustment {
  int32_t token;
  float penalty = 1;
  float bias = 0;
};

/// How Sample treats one output: adjustments and mask, then temperature, top-k, top-p and min-p, each on
/// what the one before kept, as transformers does. A filter keeps all that tie with its last token.
/// The token is the kept one with the largest logit / temperature + gumbel_noise(key, token), the lowest
/// id on a tie. So it depends only on logits and key, whatever the batch or the back end.
struct Sampling {
  float temperature = 0;  // 0 is greedy
  int top_k = 0;          // 0 is no filter
  float top_p = 1;
  float min_p = 0;
  uint64_t key = 0;                     // a well-mixed hash of the seed and the position
  std::vector<Adjustment> adjustments;  // by rising token, each token once
  std::vector<uint32_t> allowed;        // bit t % 32 of word t / 32 allows token t; empty allows all
  int alternatives = 0;                 // likeliest tokens to report, at most kMaxAlternatives
};
constexpr int kMaxAlternatives = 32;

struct PageCopy {
  int from, to;
};

/// In Batch::tokens: the token that the step submitted just before this one chose for an output.
constexpr int32_t sampled_token(int output) { return -1 - output; }

struct Batch {
  int plan = 0;
  std::vector<Span> spans;
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions, token_types;  // a row each, if the plan's Embed has such a table
  std::vector<std::vector<float>> rotations;    // each table's [rows, head_dim]: the cosines, then the sines
  std::vector<Output> outputs;                  // with none, ops on output rows are skipped
  std::vector<Sampling> samplings;              // an output each; with none, Sample is skipped
  std::vector<PageCopy> page_copies;            // made before the step
  std::vector<std::vector<float>> inputs;       // one for each of Plan::inputs
  std::vector<Value> wanted;                    // any values of the plan, to be read back

  int rows() const { return int(tokens.size()); }
};

/// Log-probabilities are those after adjustments and mask, before temperature and filters.
struct Candidate {
  int32_t token;
  float log_probability;
};

struct Choice {
  Candidate chosen;                     // token -1: a logit was not finite, or nothing was allowed
  std::vector<Candidate> alternatives;  // likeliest first, banned tokens left out
};

struct StepResult {
  std::vector<Choice> choices;             // one for each of Batch::samplings
  std::vector<std::vector<float>> values;  // one for each of Batch::wanted, [rows, width]
};

}  // namespace plancha
