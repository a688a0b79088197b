#pragma once

#include <gtest/gtest.h>

#include "backends/device.h"
#include "backends/sketch.h"

// Runs each test on every tier of every device, in both precisions, beside the reference.
// PLANCHA_TEST_DEVICE narrows the devices to a list such as cpu,vulkan or vulkan:1, and PLANCHA_TEST_LARGE=1
// adds real models' sizes.
namespace plancha::test {

struct Target {
  std::string device, tier;
  Precision precision;
};
std::vector<Target> targets();
/// Such as cpu_avx2_float32.
std::ostream& operator<<(std::ostream& stream, const Target& target);

/// The typical relative error of one op, by what its inputs are rounded to.
constexpr double kFloatNoise = 0x1p-19;  // 24 bits, less what sums of thousands and an exponential lose
constexpr double kHalfNoise = 0x1p-9;    // bfloat16, the coarser 16-bit float
constexpr double kByteNoise = 0x1p-7;    // a step of 1/127 of a block's largest

/// All the rows' error is within 2 `noise` of their size, and each element's within 8.
void expect_close(std::span<const float> actual, std::span<const float> expected, int width, double noise);
void expect_same(const Choice& actual, const Choice& expected, double log_probability_error);

class BackendTest : public testing::TestWithParam<Target> {
 protected:
  static bool large();
  static Device& device();
  /// That of an op which may narrow its inputs: a linear with weights in `format`, or attention.
  static double noise(Format format = Format::kF16);

  /// Loads the sketch into `runner` and `reference`.
  void load(int pages = 0);
  /// Runs one step on both, and compares the wanted values and the choices.
  void check(const Batch& batch, double noise);
  void compare(const Batch& batch, const StepResult& actual, const StepResult& expected, double noise) const;

  Sketch sketch;
  std::unique_ptr<Runner> runner, reference;
};

}  // namespace plancha::test

#define PLANCHA_ON_EVERY_BACKEND(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(targets()), testing::PrintToStringParamName())
