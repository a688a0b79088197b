#include "backends/harness.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backends/devices.h"
#include "backends/reference.h"
#include "base/os.h"

namespace plancha::test {

std::vector<Target> targets() {
  static const std::vector<DeviceDescription> devices = list_devices();
  std::vector<Target> found;
  for (const DeviceDescription& device : devices) {
    const std::string wanted = "," + environment("PLANCHA_TEST_DEVICE").value_or(device.id) + ",";
    const auto named = [&](const std::string& name) {
      return wanted.find("," + name + ",") != std::string::npos;
    };
    if (!named(device.id) && !named(device.id.substr(0, device.id.find(':')))) continue;
    for (const std::string& tier : device.tiers)
      for (const Precision precision : {Precision::kAuto, Precision::kFloat32})
        found.push_back({device.id, tier, precision});
  }
  return found;
}

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  for (const char letter : target.device + "_" + target.tier) stream << (std::isalnum(letter) ? letter : '_');
  return stream << (target.precision == Precision::kAuto ? "_auto" : "_float32");
}

void expect_close(std::span<const float> actual, std::span<const float> expected, int width, double noise) {
  ASSERT_EQ(actual.size(), expected.size());
  if (expected.empty()) return;
  std::vector<double> sizes(expected.size() / width);  // a row's root mean square
  for (size_t i = 0; i < expected.size(); ++i) sizes[i / width] += double(expected[i]) * expected[i] / width;
  for (double& size : sizes) size = std::sqrt(size);
  // A narrow row can be small by chance, so none counts as smaller than the median.
  std::vector<double> sorted = sizes;
  std::sort(sorted.begin(), sorted.end());
  const double median = sorted[sorted.size() / 2] + 1e-30;

  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double size = std::max(sizes[i / width], median), error = double(actual[i]) - expected[i];
    if (!(std::abs(error) <= 8 * noise * (size + std::abs(expected[i]))))
      FAIL() << "row " << i / width << " of " << sizes.size() << ", column " << i % width << " of " << width
             << ": " << actual[i] << " should be " << expected[i];
    squares += error * error / (size * size);
  }
  EXPECT_LE(std::sqrt(squares / double(expected.size())), 2 * noise) << sizes.size() << " rows of " << width;
}

void expect_same(const Choice& actual, const Choice& expected, double log_probability_error) {
  const auto expect_candidate = [&](const Candidate& ours, const Candidate& theirs) {
    EXPECT_EQ(ours.token, theirs.token);
    EXPECT_NEAR(ours.log_probability, theirs.log_probability, log_probability_error);
  };
  ASSERT_EQ(actual.chosen.token, expected.chosen.token);
  if (expected.chosen.token < 0) return;
  expect_candidate(actual.chosen, expected.chosen);
  ASSERT_EQ(actual.alternatives.size(), expected.alternatives.size());
  for (size_t i = 0; i < expected.alternatives.size(); ++i)
    expect_candidate(actual.alternatives[i], expected.alternatives[i]);
}

bool BackendTest::large() { return environment("PLANCHA_TEST_LARGE") == "1"; }

Device& BackendTest::device() {
  // Opening a GPU is slow, so devices stay open until the tests end.
  static std::map<std::string, std::unique_ptr<Device>> opened;
  std::unique_ptr<Device>& device = opened[GetParam().device + " " + GetParam().tier];
  if (!device) device = open_device(GetParam().device, {.tier = GetParam().tier}).device;
  return *device;
}

double BackendTest::noise(Format format) {
  if (GetParam().precision == Precision::kFloat32) return kFloatNoise;
  return info(format).quantised() ? kByteNoise : kHalfNoise;
}

void BackendTest::load(int pages) {
  runner = device().load(sketch.program, GetParam().precision);
  reference = load_reference(sketch.program);
  if (pages == 0) return;
  runner->grow_cache(pages);
  reference->grow_cache(pages);
}

void BackendTest::check(const Batch& batch, double noise) {
  runner->submit(batch);
  reference->submit(batch);
  compare(batch, runner->wait(), reference->wait(), noise);
}

void BackendTest::compare(const Batch& batch, const StepResult& actual, const StepResult& expected,
                          double noise) const {
  ASSERT_EQ(actual.values.size(), batch.wanted.size());
  for (size_t i = 0; i < batch.wanted.size(); ++i) {
    SCOPED_TRACE("wanted value " + std::to_string(i));
    const int width = sketch.program.plans[batch.plan].values[batch.wanted[i]].width;
    expect_close(actual.values[i], expected.values[i], width, noise);
  }
  ASSERT_EQ(actual.choices.size(), batch.samplings.size());
  for (size_t i = 0; i < batch.samplings.size(); ++i) {
    SCOPED_TRACE("choice " + std::to_string(i));
    expect_same(actual.choices[i], expected.choices[i], 32 * noise);  // logits reach about 32
  }
}

}  // namespace plancha::test
