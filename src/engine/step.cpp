#include "engine/step.h"

#include <algorithm>

#include "base/error.h"

namespace plancha::engine {
namespace {

// Tokens [start, end) of a sequence, whose first goes to this row.
struct Range {
  int start, end, row;
  int row_of(int token) const { return row + token - start; }
};

// The length of a pass over this many tokens, as rotary tables count it.
int reach(const Job& job, int tokens) {
  return job.positions.empty() ? tokens : std::ranges::max(job.positions) + 1;
}

void add_rows(Batch& batch, const Sequence& sequence, bool encodes, Range range, models::Network& network) {
  const Job& job = sequence.job;
  const Tokens& tokens = encodes ? job.source : job.tokens;
  const int pass = encodes ? reach(job, range.end) : sequence.table.origin.rotary_length;
  for (int i = range.start; i < range.end; ++i) {
    batch.tokens.push_back(i < int(tokens.size()) ? tokens[i] : sampled_token(sequence.output));
    const int position = job.positions.empty() ? i : job.positions[i];
    if (network.position_rows > 0) batch.positions.push_back(position);
    if (network.token_types > 0)
      batch.token_types.push_back(job.token_types.empty() ? 0 : job.token_types[i]);
    for (size_t table = 0; table < network.ropes.size(); ++table)
      network.ropes[table].append(batch.rotations[table], position, std::max(pass, position + 1));
  }
}

void add_samplings(Batch& batch, Slice& slice, Range range) {
  slice.sequence->output = int(batch.outputs.size());
  ++slice.sequence->awaited;
  batch.samplings.resize(batch.outputs.size());  // readouts before this one are sampled greedily, for nothing
  int token = range.end - int(slice.samplings.size());
  for (Sampling& sampling : slice.samplings) {
    batch.outputs.push_back({range.row_of(token++)});
    batch.samplings.push_back(std::move(sampling));
  }
}

void add_readout(Batch& batch, Slice& slice, Range range) {
  Sequence& sequence = *slice.sequence;
  const Readout& readout = sequence.job.readout;
  const int first = sequence.unread;
  if (first >= range.end) return;
  slice.first_read_row = range.row_of(first);
  slice.read_rows = range.end - first;
  sequence.unread = range.end;
  if (!readout.pooled) {
    for (int token = first; token < range.end; ++token) batch.outputs.push_back({range.row_of(token)});
  } else if (readout.pooled->first_row >= first && readout.pooled->first_row < range.end) {
    batch.outputs.push_back({range.row_of(readout.pooled->first_row), readout.pooled->rows});
  }
  for (const Value value : readout.values)
    if (std::ranges::count(batch.wanted, value) == 0) batch.wanted.push_back(value);
}

}  // namespace

// Dynamic scaling leaves the prompt's keys as its own pass made them. LongRoPE makes all of them again.
int rotary_length(const models::Network& network, const Job& job, int length) {
  int pass = 0;
  for (const models::Rope& rope : network.ropes) {
    if (const int prompt = reach(job, job.prompt_length); rope.stretches(prompt))
      pass = std::max(pass, prompt);
    if (const int most = rope.switch_length(); most > 0 && reach(job, length) > most)
      pass = std::max(pass, most + 1);
  }
  return pass;
}

void Slice::choose_samplings() {
  Job& job = sequence->job;
  const int end = sequence->computed + rows;
  if (!job.rules || end < sequence->length()) return;
  Tokens guessed = guesses.empty() ? Tokens() : job.tokens;
  guessed.insert(guessed.end(), guesses.begin(), guesses.end());
  const std::span<const int32_t> tokens = guesses.empty() ? job.tokens : guessed;
  for (int length = end; length <= end + int(guesses.size()); ++length) {
    const auto history = tokens.first(std::min(length, int(tokens.size())));
    samplings.push_back(
        job.rules->sampling(history, job.prompt_length, length - job.prompt_length, job.stream));
    if (job.grammar) samplings.back().allowed = job.grammar->allowed();
  }
}

Batch Step::lay_out(models::Network& network) {
  Batch batch{.plan = encodes ? network.encoder->plan : network.decoder->plan};
  std::ranges::stable_partition(slices, [](const Slice& slice) { return slice.rows == 1; });
  batch.rotations.resize(network.ropes.size());
  batch.spans.reserve(slices.size());
  for (Slice& slice : slices) {
    Sequence& sequence = *slice.sequence;
    Job& job = sequence.job;
    Tokens& tokens = encodes ? job.source : job.tokens;
    const auto guesses = int(slice.guesses.size());
    const int start = encodes ? 0 : sequence.computed;
    if (start > 0 && !network.program.state_layers.empty())
      fail(ErrorKind::kUnsupported, "a model with recurrent layers runs only in a single pass");
    const Range range{start, start + slice.rows + guesses, batch.rows()};
    Span& span = batch.spans.emplace_back(start, range.end - start,
                                          (encodes ? sequence.source : sequence.table).pages);
    if (!encodes && sequence.encoded) {
      span.source_pages = sequence.source.pages.front();
      span.source_length = int(job.source.size());
    }

    tokens.insert(tokens.end(), slice.guesses.begin(), slice.guesses.end());
    add_rows(batch, sequence, encodes, range, network);
    slice.first_output = int(batch.outputs.size());
    if (!slice.samplings.empty()) add_samplings(batch, slice, range);
    if (!job.rules && encodes == job.tokens.empty()) {
      add_readout(batch, slice, range);
      slice.last = range.end == int(tokens.size());
    }
    slice.outputs = int(batch.outputs.size()) - slice.first_output;
    tokens.resize(tokens.size() - guesses);

    ++sequence.in_flight;
    sequence.checking = guesses > 0;
    if (!encodes) sequence.computed = range.end;
  }
  if (!batch.samplings.empty()) batch.samplings.resize(batch.outputs.size());
  const Plan& plan = network.program.plans[batch.plan];
  if (batch.outputs.empty())
    std::erase_if(batch.wanted, [&](Value value) { return plan.values[value].rows == Rows::kOutputs; });
  std::ranges::sort(batch.wanted);
  wanted = batch.wanted;
  return batch;
}

void Step::read(const Slice& slice, const StepResult& result, const models::Network& network) const {
  if (slice.read_rows == 0) return;
  const Plan& plan = network.program.plans[encodes ? network.encoder->plan : network.decoder->plan];
  Sequence& sequence = *slice.sequence;
  const std::vector<Value>& values = sequence.job.readout.values;
  sequence.values.resize(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto [kind, width] = plan.values[values[i]];
    const int64_t first = kind == Rows::kTokens ? slice.first_read_row : slice.first_output;
    const int64_t rows = kind == Rows::kTokens ? slice.read_rows : slice.outputs;
    if (rows == 0) continue;
    const std::vector<float>& all = result.values[std::ranges::find(wanted, values[i]) - wanted.begin()];
    Matrix& matrix = sequence.values[i];
    matrix.values.insert(matrix.values.end(), all.begin() + first * width,
                         all.begin() + (first + rows) * width);
    matrix.rows += rows;
    matrix.columns = width;
  }
}

}  // namespace plancha::engine
