#pragma once

#include "plan/program.h"

namespace plancha {

/// An op's weights that can stay in host memory while the rest of the program is on a GPU.
struct Movable {
  enum class Kind { kTable, kExperts, kMlp, kOther, kHead };  // in the order that they leave a full GPU

  Kind kind;
  int plan, layer;  // of the first op that uses them
  const Op* op;
  std::vector<Weight> weights;

  /// The share of the weights that one row reads.
  double share_read() const;
  /// Whether a long step has the GPU multiply by them.
  bool streams() const { return kind != Kind::kTable && kind != Kind::kHead; }
};

/// In running order. Weights that serve in two ways, as a tied head does, are not among them.
std::vector<Movable> movables(const Program& program);

}  // namespace plancha
