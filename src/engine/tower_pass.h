#pragma once

#include "backends/device.h"
#include "models/tower.h"

namespace plancha::engine {

/// One image on its way through a tower, in steps between which other work can run.
class TowerPass {
 public:
  /// A step does about `budget` multiplications at most.
  TowerPass(const models::Tower& tower, const media::PreparedImage& image, int64_t budget);

  /// Of the tower's cache. A pass needs the same ones, untouched, at each step.
  int pages() const;
  bool done() const { return stage_ == stages_->size(); }
  /// If it throws, the pass is of no further use.
  void step(Runner& runner, std::span<const int> pages);

  // Once it is done.
  std::vector<std::vector<float>> take_results();
  const std::vector<int>& cells() const { return input_.cells; }

 private:
  Batch lay_out(const models::Tower::Stage& stage, int end, std::span<const int> pages);
  bool is_read_later(Value value) const;

  const models::Tower& tower_;
  models::TowerInput input_;  // with the values so far
  const std::vector<models::Tower::Stage>* stages_;
  int step_rows_;
  size_t stage_ = 0;
  int row_ = 0;
};

}  // namespace plancha::engine
