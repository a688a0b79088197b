#include "backends/split_runner.h"

#include <algorithm>
#include <deque>
#include <set>

#include "backends/split_program.h"
#include "base/strings.h"

namespace plancha {
namespace {

class SplitRunner : public Runner {
 public:
  SplitRunner(const Program& program, Precision precision, std::span<const DeviceShare> shares) {
    std::vector<int> layers;
    for (const DeviceShare& share : shares) layers.push_back(share.layers);
    SplitProgram split = split_program(program, layers);
    plans_ = std::move(split.stages);
    for (const Plan& plan : program.plans) inputs_.push_back(plan.inputs);
    for (size_t part = 0; part < shares.size(); ++part)
      if (!split.parts[part].plans.empty())
        runners_[int(part)] = shares[part].device->load(split.parts[part], precision);
  }

  int64_t page_bytes() const override {
    int64_t bytes = 0;
    for (const auto& [part, runner] : runners_) bytes += runner->page_bytes();
    return bytes;
  }

  int state_pages() const override {
    int pages = 0;
    for (const auto& [part, runner] : runners_) pages = std::max(pages, runner->state_pages());
    return pages;
  }

  void grow_cache(int pages) override {
    for (const auto& [part, runner] : runners_) runner->grow_cache(pages);
  }

  void submit(Batch batch) override { queue_.push_back(std::move(batch)); }

  StepResult wait() override {
    Batch batch = std::move(queue_.front());
    queue_.pop_front();
    for (int32_t& token : batch.tokens)
      if (token < 0) token = std::max(last_choices_[sampled_token(token)].chosen.token, 0);
    const std::vector<Stage>& stages = plans_[batch.plan];
    std::set<Value> needed(batch.wanted.begin(), batch.wanted.end());
    for (const Stage& stage : stages) needed.insert(stage.inputs.begin(), stage.inputs.end());

    StepResult result;
    std::map<Value, std::vector<float>> values;
    for (size_t i = 0; i < batch.inputs.size(); ++i)
      values[inputs_[batch.plan][i]] = std::move(batch.inputs[i]);
    std::set<int> copied;
    for (const Stage& stage : stages) {
      Batch piece{stage.plan, batch.spans, batch.tokens, batch.positions, batch.token_types, batch.rotations};
      if (stage.has_outputs) piece.outputs = batch.outputs;
      if (stage.samples) piece.samplings = std::move(batch.samplings);
      if (copied.insert(stage.part).second) piece.page_copies = batch.page_copies;
      for (const Value value : stage.inputs) piece.inputs.push_back(values.at(value));
      std::vector<Value> wanted = stage.written;
      std::erase_if(wanted, [&](Value value) { return !needed.contains(value); });
      for (const Value value : wanted) piece.wanted.push_back(stage.values.at(value));

      Runner& runner = *runners_.at(stage.part);
      runner.submit(std::move(piece));
      StepResult partial = runner.wait();
      for (size_t i = 0; i < wanted.size(); ++i) values[wanted[i]] = std::move(partial.values[i]);
      if (stage.samples) result.choices = std::move(partial.choices);
    }
    for (const Value value : batch.wanted) result.values.push_back(std::move(values.at(value)));
    last_choices_ = result.choices;
    return result;
  }

  std::vector<OpTime> profile(bool enabled) override {
    std::vector<OpTime> times;
    for (const auto& [part, runner] : runners_)
      for (const OpTime& time : runner->profile(enabled))
        times.push_back({formatted("part {}: {}", part + 1, time.name), time.calls, time.seconds});
    return times;
  }

  int tune() override {
    int kernels = 0;
    for (const auto& [part, runner] : runners_) kernels += runner->tune();
    return kernels;
  }

 private:
  std::vector<std::vector<Stage>> plans_;
  std::vector<std::vector<Value>> inputs_;          // of each plan
  std::map<int, std::unique_ptr<Runner>> runners_;  // by part
  std::deque<Batch> queue_;
  std::vector<Choice> last_choices_;
};

}  // namespace

std::unique_ptr<Runner> load_split(const Program& program, Precision precision,
                                   std::span<const DeviceShare> shares) {
  return std::make_unique<SplitRunner>(program, precision, shares);
}

}  // namespace plancha
