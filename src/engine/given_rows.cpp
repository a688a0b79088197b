#include "engine/given_rows.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/parallel.h"

namespace plancha::engine {
namespace {

void hold_places(Tokens& tokens, const Matrix& rows, int32_t placeholder) {
  if (rows.rows < 0 ||
      (rows.rows > 0 && (rows.columns < 1 || std::ssize(rows.values) / rows.columns != rows.rows)))
    fail(ErrorKind::kInvalidArgument, "the embeddings have {} values for {} rows of {}", rows.values.size(),
         rows.rows, rows.columns);
  if (tokens.empty()) tokens.assign(rows.rows, kNoToken);
  if (std::ssize(tokens) < rows.rows)
    fail(ErrorKind::kInvalidArgument, "there are {} embeddings for {} tokens", rows.rows, tokens.size());
  std::ranges::replace(std::span(tokens).first(rows.rows), kNoToken, placeholder);
}

void check_given(const Matrix& rows, const std::optional<models::Stack>& stack) {
  if (rows.rows == 0) return;
  if (!stack || !stack->given)
    fail(ErrorKind::kUnsupported,
         "this model takes no embeddings: its layers look up the tokens' ids too, or it was not loaded as a "
         "Model");
  if (rows.columns != stack->given->width)
    fail(ErrorKind::kInvalidArgument, "the embeddings are {} wide, but the model's are {}", rows.columns,
         stack->given->width);
  if (!std::ranges::all_of(rows.values, [](float value) { return std::isfinite(value); }))
    fail(ErrorKind::kInvalidArgument, "the embeddings are not finite");
}

size_t hash_of(const Matrix& rows) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(rows.values.data()), rows.values.size() * sizeof(float)});
}

}  // namespace

Input with_placeholders(const models::Network& network, Input input) {
  int32_t placeholder = 0;
  while (placeholder == network.position_pad || placeholder == network.classifier_pad) ++placeholder;
  hold_places(input.tokens, input.embeddings, placeholder);
  hold_places(input.decoder_tokens, input.decoder_embeddings, placeholder);
  return input;
}

void give_rows(Job& job, const models::Network& network, const Input& input) {
  if (input.embeddings.rows == 0 && input.decoder_embeddings.rows == 0) return;
  GivenRows rows = network.encoder ? GivenRows{input.embeddings, input.decoder_embeddings}
                                   : GivenRows{{}, input.embeddings};
  check_given(rows.source, network.encoder);
  check_given(rows.tokens, network.decoder);
  job.cache_salt += formatted("/{:x}/{:x}", hash_of(rows.source), hash_of(rows.tokens));
  job.given = std::make_shared<const GivenRows>(std::move(rows));
}

void lay_out_source_rows(Batch& batch, const Step& step, const Plan& plan) {
  const size_t width = plan.values[plan.inputs.front()].width;
  const std::span<float> rows = batch.inputs.emplace_back(batch.rows() * width);
  parallel_for(std::ssize(step.slices), [&](int64_t index) {
    const Slice& slice = step.slices[index];
    slice.sequence->job.write_source(rows.subspan(slice.first_row * width, slice.rows * width));
  });
}

void lay_out_given_rows(Batch& batch, const Step& step, const models::Network& network) {
  // A draft model has no such plan, and guesses from the placeholders.
  const auto& taker = (step.encodes ? network.encoder : network.decoder)->given;
  if (!taker) return;
  size_t at = 0;
  for (size_t i = 0; i < step.slices.size(); at += size_t(batch.spans[i++].length) * taker->width) {
    const GivenRows* given = step.slices[i].sequence->job.given.get();
    if (!given) continue;
    const Matrix& rows = step.encodes ? given->source : given->tokens;
    const Span& span = batch.spans[i];
    const int64_t count = std::min<int64_t>(rows.rows - span.start, span.length) * taker->width;
    if (count <= 0) continue;
    if (batch.inputs.empty()) {
      const size_t size = size_t(batch.rows()) * taker->width;
      batch.plan = taker->plan;
      batch.inputs = {std::vector<float>(size, 1), std::vector<float>(size)};
    }
    std::fill_n(&batch.inputs[0][at], count, 0.0F);
    std::ranges::transform(std::span(rows.row(span.start).data(), count), &batch.inputs[1][at],
                           [&](float value) { return value * taker->scale; });
  }
}

}  // namespace plancha::engine
