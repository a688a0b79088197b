// print_prediction MODEL DEVICE TOKEN...: runs a model's prediction layer for
// tests/python/test_prediction.py. It prints the logits of a guess after each token but the first, then of a
// guess that follows the last one.
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "backends/devices.h"
#include "models/files.h"
#include "models/network.h"

using namespace plancha;

int main(int count, char** arguments) {
  models::Network network = models::build_network(models::read_model(arguments[1]), {});
  const models::Prediction prediction = network.prediction.value();
  const auto runner = open_device(arguments[2]).device->load(network.program, Precision::kFloat32);
  std::vector<int32_t> tokens;
  for (int i = 3; i < count; ++i) tokens.push_back(std::stoi(arguments[i]));
  std::vector<int> pages(tokens.size() / kPageTokens + 1);
  std::iota(pages.begin(), pages.end(), 0);
  runner->grow_cache(int(pages.size()));

  const auto run = [&](Batch batch, int start) {
    batch.spans = {{start, batch.rows(), {pages}}};
    batch.rotations.resize(1);
    for (int row = 0; row < batch.rows(); ++row) {
      network.ropes[0].append(batch.rotations[0], start + row, start + batch.rows());
      batch.outputs.push_back({row});
      batch.samplings.emplace_back();
    }
    runner->submit(std::move(batch));
    return runner->wait();
  };
  const auto guess = [&](std::vector<int32_t> next, std::vector<float> hidden, int start) {
    return run({.plan = prediction.plan,
                .tokens = std::move(next),
                .inputs = {std::move(hidden)},
                .wanted = {prediction.logits, prediction.hidden}},
               start);
  };
  const StepResult decoded =
      run({.tokens = {tokens.begin(), tokens.end() - 1}, .wanted = {prediction.source}}, 0);
  const StepResult first = guess({tokens.begin() + 1, tokens.end()}, decoded.values[0], 0);
  const int32_t guessed = first.choices.back().chosen.token;
  const StepResult second =
      guess({guessed}, {first.values[1].end() - network.hidden_size, first.values[1].end()},
            int(tokens.size()) - 1);
  std::cout << nlohmann::json{{"first", first.values[0]}, {"guess", guessed}, {"second", second.values[0]}};
}
