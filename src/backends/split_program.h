#pragma once

#include <map>

#include "plan/program.h"

// Cuts a program into one for each device.
namespace plancha {

/// The layers before which a program can be cut, from 0, and then their number. A layer that reads an earlier
/// one's keys stays with it.
std::vector<int> cut_points(const Program& program);

/// Consecutive ops of a plan that run on one device, as a plan of that device's program.
struct Stage {
  int part, plan;
  std::map<Value, Value> values;       // from the whole plan's to the stage's
  std::vector<Value> inputs, written;  // as the whole plan numbers them
  bool has_outputs = false, samples = false;
};

struct SplitProgram {
  std::vector<Program> parts;
  std::vector<std::vector<Stage>> stages;  // for each plan of the whole
};

/// The parts get these numbers of layers or, in a draft model with fewer, about the same shares.
SplitProgram split_program(const Program& program, std::span<const int> layers);

}  // namespace plancha
