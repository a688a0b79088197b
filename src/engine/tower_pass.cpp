#include "engine/tower_pass.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace plancha::engine {
namespace {

constexpr int kLeastTowerRows = 96;

// Calls visit(first row, end, first page) for each view or window. Returns the pages of them all.
int for_segments(const std::vector<int>& ends, const auto& visit) {
  int first = 0, page = 0;
  for (const int end : ends) {
    visit(first, end, page);
    page += ceil_div(end - std::exchange(first, end), kPageTokens);
  }
  return page;
}

template <class T>
std::vector<T> rows_of(const std::vector<T>& all, int rows, int first, int end) {
  const auto width = std::ssize(all) / rows;
  return {all.begin() + first * width, all.begin() + end * width};
}

}  // namespace

TowerPass::TowerPass(const models::Tower& tower, const media::PreparedImage& image, int64_t budget)
    : tower_(tower),
      input_(models::tower_input(tower, image)),
      stages_(&tower.whole),
      step_rows_(input_.view_ends.back()) {
  int longest = 0;
  for_segments(input_.view_ends, [&](int first, int end, int) { longest = std::max(longest, end - first); });
  const int64_t rows =
      budget / (tower.row_products + tower.key_products * longest);  // through all the layers
  if (rows >= step_rows_) return;
  stages_ = &tower.parted;
  const auto in_a_layer = int(std::min<int64_t>(rows * std::max(tower.layers, 1), step_rows_));
  step_rows_ = round_up(std::max(in_a_layer, kLeastTowerRows), tower.cell * tower.cell);
}

int TowerPass::pages() const {
  return for_segments(input_.window_ends, [](int, int, int) {});  // a view takes no more than its windows
}

bool TowerPass::is_read_later(Value value) const {
  return std::ranges::any_of(std::span(*stages_).subspan(stage_ + 1),
                             [&](const auto& stage) { return std::ranges::contains(stage.inputs, value); });
}

Batch TowerPass::lay_out(const models::Tower::Stage& stage, int end, std::span<const int> pages) {
  const int rows = input_.view_ends.back(), cell = tower_.cell * tower_.cell;
  Batch batch{.plan = stage.plan,
              .tokens = rows_of(input_.tokens, rows, row_, end),
              .positions = rows_of(input_.positions, rows, row_, end),
              .token_types = rows_of(input_.token_types, rows, row_, end),
              .rotations = {rows_of(input_.rotations, rows, row_, end)},
              .wanted = stage.wanted};
  for_segments(stage.windows ? input_.window_ends : input_.view_ends, [&](int first, int last, int page) {
    const int from = std::max(first, row_), to = std::min(last, end);
    if (from >= to) return;
    const auto own = pages.subspan(page, ceil_div(last - first, kPageTokens));
    const std::vector<int> table(own.begin(), own.end());
    batch.spans.push_back({from - first, to - from, {table}, table, last - first});
  });
  for (int row = 0; stage.merges && row < end - row_; row += cell) batch.outputs.push_back({row, cell});
  for (const Value value : stage.inputs) {
    std::vector<float>& all = input_.values[value];
    const bool is_spent = end == rows && !is_read_later(value);
    batch.inputs.push_back(is_spent && row_ == 0 ? std::move(all) : rows_of(all, rows, row_, end));
    if (is_spent) input_.values.erase(value);
  }
  return batch;
}

void TowerPass::step(Runner& runner, std::span<const int> pages) {
  const models::Tower::Stage& stage = (*stages_)[stage_];
  const int rows = input_.view_ends.back(), end = std::min(row_ + step_rows_, rows);
  runner.submit(lay_out(stage, end, pages));
  StepResult result = runner.wait();
  for (size_t i = 0; i < stage.outputs.size(); ++i) {
    std::vector<float>& all = input_.values[stage.outputs[i]];
    if (row_ == 0) {
      all = std::move(result.values[i]);
    } else {
      all.insert(all.end(), result.values[i].begin(), result.values[i].end());
    }
  }
  row_ = end % rows;
  if (end == rows) ++stage_;
}

std::vector<std::vector<float>> TowerPass::take_results() {
  std::vector<std::vector<float>> results;
  results.reserve(tower_.results.size());
  for (const Value value : tower_.results) results.push_back(std::move(input_.values[value]));
  return results;
}

}  // namespace plancha::engine
