#include "engine/step.h"

#include <algorithm>

#include "engine/adapters.h"
#include "engine/frames.h"
#include "engine/given_rows.h"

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
  const int pass = encodes ? reach(job, range.end) : sequence.table.outline.origin.rotary_length;
  for (int i = range.start; i < range.end; ++i) {
    batch.tokens.push_back(i < int(tokens.size()) ? tokens[i] : sampled_token(sequence.output));
    const int position = job.positions.empty() ? i : job.positions[i];
    if (network.position_rows > 0) batch.positions.push_back(position);
    if (network.token_types > 0)
      batch.token_types.push_back(job.token_types.empty() ? 0 : job.token_types[i]);
    add_rotations(batch, network, sequence, position, pass);
  }
}

// The end of a prompt is left undecided as guesses are: a template may rewrite it, and the same prompt again
// needs the state from before its last token.
void add_state(Span& span, Slice& slice) {
  const PageTable& table = slice.sequence->table;
  const int end = span.start + span.length;
  span.read_state = table.state;
  span.write_state = table.next_state;
  span.accepted = span.start - table.decided;
  span.guesses = int(slice.guesses.size());
  if (slice.guesses.empty() && end == table.outline.given)
    span.guesses = std::min(span.length - 1, kMaxStateGuesses);
  slice.decided = end - span.guesses;
}

void add_samplings(Batch& batch, Slice& slice, Range range) {
  slice.sequence->output = int(batch.outputs.size());
  ++slice.sequence->awaited;
  batch.samplings.resize(batch.outputs.size());  // readouts before this one are sampled greedily, for nothing
  int token = range.end - 1 - int(slice.guesses.size());
  for (Sampling& sampling : slice.samplings) {
    batch.outputs.push_back({range.row_of(slice.guesses.empty() ? token : token++)});
    batch.samplings.push_back(std::move(sampling));
  }
}

void want(Batch& batch, Value value) {
  if (std::ranges::count(batch.wanted, value) == 0) batch.wanted.push_back(value);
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
  for (const Value value : readout.values) want(batch, value);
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

void add_rotations(Batch& batch, models::Network& network, const Sequence& sequence, int position, int pass) {
  pass = std::max(pass, position + 1);
  if (sequence.images && !network.tower->axes.empty())
    return network.ropes[0].append(batch.rotations[0], sequence.images->position(position),
                                   network.tower->axes, pass);
  for (size_t table = 0; table < network.ropes.size(); ++table)
    network.ropes[table].append(batch.rotations[table], position, pass);
}

void Slice::choose_sampling() {
  Job& job = sequence->job;
  const int end = sequence->computed + rows;
  if (!job.rules || end < sequence->length()) return;
  samplings.push_back(
      job.rules->sampling(job.tokens, job.prompt_length, end - job.prompt_length, job.stream));
  if (job.grammar) samplings.back().allowed = job.grammar->allowed();
  if (job.dictation)
    samplings = job.dictation->samplings(job.reply(), end > sequence->length(), samplings[0]);
}

bool Slice::add_guess(int32_t token) try {
  const Job& job = sequence->job;
  if (job.rules->ends_with(token)) return false;
  if (job.grammar) {
    if (!grammar) grammar = job.grammar;
    if (!grammar->allows(token)) return false;
    grammar->accept(token);
    if (grammar->finished()) return false;
  }
  Tokens history;
  if (job.rules->need_history()) {
    history = job.tokens;
    history.insert(history.end(), guesses.begin(), guesses.end());
    history.push_back(token);
  }
  Sampling next =
      job.rules->sampling(history, job.prompt_length, job.generated() + int(samplings.size()), job.stream);
  if (grammar) next.allowed = grammar->allowed();
  samplings.push_back(std::move(next));
  guesses.push_back(token);
  return true;
} catch (const Error&) {  // the grammar cannot go on from there, which matters only if the model does
  return false;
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
    const int start = slice.start = encodes ? 0 : sequence.computed;
    const Range range{start, start + slice.rows + guesses, slice.first_row = batch.rows()};
    Span& span = batch.spans.emplace_back(start, range.end - start,
                                          (encodes ? sequence.source : sequence.table).pages);
    if (!encodes && sequence.encoded) {
      span.source_pages = sequence.source.pages.front();
      span.source_length = int(job.source.size());
    }
    if (!sequence.table.next_state.empty()) add_state(span, slice);
    std::ranges::copy(sequence.table.copies, std::back_inserter(batch.page_copies));

    tokens.insert(tokens.end(), slice.guesses.begin(), slice.guesses.end());
    add_rows(batch, sequence, encodes, range, network);
    slice.first_output = int(batch.outputs.size());
    if (!slice.samplings.empty()) add_samplings(batch, slice, range);
    if (!job.rules && encodes == job.tokens.empty()) {
      add_readout(batch, slice, range);
      slice.last = range.end == int(tokens.size());
    }
    if (slice.feeds_predictor) want(batch, network.prediction->source);
    slice.outputs = int(batch.outputs.size()) - slice.first_output;
    tokens.resize(tokens.size() - guesses);

    ++sequence.in_flight;
    sequence.checking = guesses > 0;
    if (!encodes) sequence.computed = range.end;
  }
  if (encodes && network.hearing) lay_out_frames(batch, *this, *network.hearing);
  if (!batch.samplings.empty()) batch.samplings.resize(batch.outputs.size());
  const Plan& plan = network.program.plans[batch.plan];
  if (batch.outputs.empty())
    std::erase_if(batch.wanted, [&](Value value) { return plan.values[value].rows == Rows::kOutputs; });
  std::ranges::sort(batch.wanted);
  wanted = batch.wanted;
  if (slices.front().sequence->job.write_source) lay_out_source_rows(batch, *this, plan);
  lay_out_given_rows(batch, *this, network);
  for (size_t i = 0; i < slices.size(); ++i)
    if (const auto& images = slices[i].sequence->images)
      images->lay_out(batch, batch.spans[i], slices[i].first_row);
  lay_out_adapters(batch, *this, network);
  return batch;
}

void Step::take_back() const {
  for (const Slice& slice : slices) {
    Sequence& sequence = *slice.sequence;
    --sequence.in_flight;
    if (!slice.samplings.empty()) --sequence.awaited;
    sequence.checking = false;
    sequence.unread -= slice.read_rows;
    if (!encodes) sequence.computed = slice.start;
  }
}

const std::vector<float>& Step::value(const StepResult& result, Value value) const {
  return result.values[std::ranges::find(wanted, value) - wanted.begin()];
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
    const std::vector<float>& all = value(result, values[i]);
    Matrix& matrix = sequence.values[i];
    matrix.values.insert(matrix.values.end(), all.begin() + first * width,
                         all.begin() + (first + rows) * width);
    matrix.rows += rows;
    matrix.columns = width;
  }
}

}  // namespace plancha::engine
