#include "backends/self_check.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "base/parallel.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

constexpr int kWidth = 256, kHeads = 4, kHeadDim = 64, kVocabulary = 96, kSequences = 9,
              kPrompt = 2 * kPageTokens, kLongPages = 128;
constexpr double kTolerance = 0.1;  // 8-bit inputs cost about 0.02; a wrong kernel is off by about 1
constexpr Value kLogits = 9;

Program layer() {
  Program program{.cache_layers = {{kHeads / 2, kHeadDim}}};
  std::mt19937 random(1);
  const auto weight = [&](Format format, std::vector<int64_t> shape, float deviation) {
    std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1));
    for (float& value : values) value = std::normal_distribution<float>(0, deviation)(random);
    program.weights.push_back(convert(make_tensor("self-check", std::move(shape), values), format));
    return Weight(program.weights.size() - 1);
  };
  const auto matrix = [&](Format format, int rows) {
    return Linear::Segment{weight(format, {rows, kWidth}, 1.0F / 16)};
  };
  const auto tokens = [](int width) { return ValueShape{Rows::kTokens, width}; };
  program.plans.push_back(
      {{tokens(kWidth),
        tokens(kWidth),
        tokens(2 * kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        {Rows::kOutputs, kWidth},
        {Rows::kOutputs, kVocabulary}},
       {Embed{0, weight(Format::kQ8_0, {kVocabulary, kWidth}, 1)},
        Norm{0, 1, weight(Format::kF32, {kWidth}, 1), {}, 1e-5F},
        Linear{1,
               2,
               {matrix(Format::kQ4_K, kWidth), matrix(Format::kQ4_K, kWidth / 2),
                matrix(Format::kQ6_K, kWidth / 2)}},
        RopeStore{2, 3, kHeads, 0, 0}, Attention{3, 4, kHeads, 0, Mask::kCausal, 0.125F},
        Linear{4, 5, {matrix(Format::kF16, kWidth)}},
        Norm{5, 6, weight(Format::kF32, {kWidth}, 1), {}, 1e-5F},
        Linear{
            6, 7, {matrix(Format::kQ4_K, kWidth), matrix(Format::kQ4_K, kWidth)}, Activation::kSilu, true, 5},
        Select{7, 8}, Linear{8, kLogits, {matrix(Format::kF16, kVocabulary)}}, Sample{kLogits}}});
  return program;
}

Batch batch_of(std::vector<Span> spans) {
  Batch batch{.spans = std::move(spans), .rotations = {{}}, .wanted = {kLogits}};
  for (const Span& span : batch.spans) {
    for (int index = span.start; index < span.start + span.length; ++index) {
      batch.tokens.push_back((index * 7 + span.pages[0][0]) % kVocabulary);
      for (const float phase : {0.0F, 1.5707963F})
        for (int i = 0; i < kHeadDim / 2; ++i)
          batch.rotations[0].push_back(std::cos(float(index) / float(i + 1) - phase));
    }
    batch.outputs.push_back({batch.rows() - 1});
    batch.samplings.emplace_back();
  }
  return batch;
}

std::string compare(const StepResult& ours, const StepResult& expected) {
  const std::vector<float>&logits = ours.values[0], &right = expected.values[0];
  double error = 0, size = 0;
  for (size_t i = 0; i < right.size(); ++i)
    error += std::pow(logits[i] - right[i], 2), size += std::pow(right[i], 2);
  if (!(std::sqrt(error / size) < kTolerance))
    return formatted("its logits are off by {:.2g}", std::sqrt(error / size));
  for (size_t row = 0; row < ours.choices.size(); ++row) {
    const auto first = logits.begin() + int(row) * kVocabulary;
    if (ours.choices[row].chosen.token != std::max_element(first, first + kVocabulary) - first)
      return "it samples the wrong token";
  }
  return "";
}

}  // namespace

std::string self_check(Device& device) {
  const Program program = layer();
  const std::unique_ptr<Device> cpu = cpu::open({.threads = 1});
  std::vector<Span> several;
  for (int page = 0; page < kSequences; ++page) several.push_back({0, 1, {{page}}});
  // A long context, whose keys are divided among workgroups, without the time to read one: pages come again.
  // Its parts differ, so that one which is lost or misweighed shows.
  std::vector<int> repeated(kLongPages, 1);
  std::fill_n(repeated.begin(), kLongPages / 3, 0);
  repeated.back() = 2;
  const int depth = (kLongPages - 1) * kPageTokens;
  const std::vector<std::vector<std::vector<Span>>> trials = {
      {{Span{0, kPrompt, {{0, 1}}}}, {Span{depth, 1, {repeated}}}, {Span{depth + 1, 20, {repeated}}}},
      {several},
      {{Span{0, 1, {{0}}}}, {Span{1, 1, {{0}}}}, {Span{2, 1, {{0}}}}}};
  std::vector<std::array<std::unique_ptr<Runner>, 2>> runners(trials.size());
  for (auto& pair : runners) {
    pair = {device.load(program, Precision::kAuto), cpu->load(program, Precision::kFloat32)};
    for (const auto& runner : pair) runner->grow_cache(kSequences);
  }
  // Most of the time goes to compiling kernels, so the trials' first steps are submitted side by side.
  parallel_for(int64_t(trials.size()), [&](int64_t i) { runners[i][0]->submit(batch_of(trials[i][0])); });
  for (size_t i = 0; i < trials.size(); ++i) {
    const auto& [ours, theirs] = runners[i];
    for (const std::vector<Span>& spans : trials[i]) {
      if (&spans != trials[i].data()) ours->submit(batch_of(spans));
      theirs->submit(batch_of(spans));
      if (std::string problem = compare(ours->wait(), theirs->wait()); !problem.empty()) return problem;
    }
  }
  return "";
}

}  // namespace plancha
