#include "backends/split.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <set>

#include "backends/cpu/cpu.h"
#include "base/error.h"

namespace plancha {
namespace {

// Calls the visitors on each index that an op holds. They may change it.
template <class AnyOp, class OnValue, class OnWeight, class OnCacheLayer>
void visit_indices(AnyOp& op, OnValue on_value, OnWeight on_weight, OnCacheLayer on_cache_layer) {
  Op copy = op;
  edit_operands(copy, [&](Operand kind, int& index) {
    if (is_weight(kind)) return on_weight(index);
    kind == Operand::kCache ? on_cache_layer(index) : on_value(index);
  });
  if constexpr (!std::is_const_v<AnyOp>) op = std::move(copy);
}

// Copies the items that are used from a list to a shorter one, and renumbers the indices to them.
template <class Item>
auto renumber(const std::vector<Item>& from, std::vector<Item>& to, std::map<int, int>& numbers) {
  return [&](int& index) {
    const auto [entry, added] = numbers.emplace(index, int(to.size()));
    if (added) to.push_back(from[index]);
    index = entry->second;
  };
}

int layer_count(const Program& program) {
  int count = 0;
  for (const Plan& plan : program.plans) count = std::max(count, std::ranges::max(plan.layers) + 1);
  return count;
}

// Consecutive ops of a plan that run on one device, as a plan of that device's program.
struct Stage {
  int share, plan;
  std::map<Value, Value> values;       // from the whole plan's to the stage's
  std::vector<Value> inputs, written;  // as the whole plan numbers them
  bool has_outputs = false, samples = false;
};

class SplitRunner : public Runner {
 public:
  SplitRunner(const Program& program, Precision precision, std::span<const DeviceShare> shares) {
    std::vector<int> owners;
    for (int share = 0; share < int(shares.size()); ++share)
      owners.insert(owners.end(), shares[share].layers, share);
    const int64_t layers = layer_count(program);  // a draft model has fewer than were shared out
    std::vector<Program> parts(shares.size());
    std::vector<std::map<int, int>> weights(shares.size()), cache_layers(shares.size());
    for (const Plan& plan : program.plans) {
      std::vector<Stage>& stages = plans_.emplace_back();
      for (size_t index = 0; index < plan.ops.size(); ++index) {
        const int share = owners[plan.layers[index] * std::ssize(owners) / layers];
        Program& part = parts[share];
        if (stages.empty() || stages.back().share != share) {
          stages.push_back({share, int(part.plans.size())});
          part.plans.emplace_back();
        }
        Stage& stage = stages.back();
        Plan& piece = part.plans.back();
        Op op = plan.ops[index];
        const auto on_value = renumber(plan.values, piece.values, stage.values);
        for (Value value : reads(op)) {
          if (stage.values.contains(value)) continue;
          stage.inputs.push_back(value);
          on_value(value);
          piece.inputs.push_back(value);
        }
        if (const auto out = writes(op)) stage.written.push_back(*out);
        stage.has_outputs |= std::holds_alternative<Select>(op);
        stage.samples |= std::holds_alternative<Sample>(op);
        visit_indices(op, on_value, renumber(program.weights, part.weights, weights[share]),
                      renumber(program.cache_layers, part.cache_layers, cache_layers[share]));
        piece.ops.push_back(std::move(op));
      }
    }
    for (size_t share = 0; share < shares.size(); ++share)
      if (!parts[share].plans.empty())
        runners_[int(share)] = shares[share].device->load(parts[share], precision);
  }

  int64_t page_bytes() const override {
    int64_t bytes = 0;
    for (const auto& [share, runner] : runners_) bytes += runner->page_bytes();
    return bytes;
  }

  void grow_cache(int pages) override {
    for (const auto& [share, runner] : runners_) runner->grow_cache(pages);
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
    std::set<int> copied;
    for (const Stage& stage : stages) {
      Batch piece{stage.plan, batch.spans, batch.tokens, batch.positions, batch.token_types, batch.rotations};
      if (stage.has_outputs) piece.outputs = batch.outputs;
      if (stage.samples) piece.samplings = std::move(batch.samplings);
      if (copied.insert(stage.share).second) piece.page_copies = batch.page_copies;
      for (const Value value : stage.inputs) piece.inputs.push_back(values.at(value));
      std::vector<Value> wanted = stage.written;
      std::erase_if(wanted, [&](Value value) { return !needed.contains(value); });
      for (const Value value : wanted) piece.wanted.push_back(stage.values.at(value));

      Runner& runner = *runners_.at(stage.share);
      runner.submit(std::move(piece));
      StepResult part = runner.wait();
      for (size_t i = 0; i < wanted.size(); ++i) values[wanted[i]] = std::move(part.values[i]);
      if (stage.samples) result.choices = std::move(part.choices);
    }
    for (const Value value : batch.wanted) result.values.push_back(std::move(values.at(value)));
    last_choices_ = result.choices;
    return result;
  }

  std::vector<OpTime> profile(bool enabled) override {
    std::vector<OpTime> times;
    for (const auto& [share, runner] : runners_)
      for (const OpTime& time : runner->profile(enabled))
        times.push_back({formatted("part {}: {}", share + 1, time.name), time.calls, time.seconds});
    return times;
  }

  int tune() override {
    int kernels = 0;
    for (const auto& [share, runner] : runners_) kernels += runner->tune();
    return kernels;
  }

 private:
  std::vector<std::vector<Stage>> plans_;
  std::map<int, std::unique_ptr<Runner>> runners_;  // by share
  std::deque<Batch> queue_;                         // a step runs when it is waited for
  std::vector<Choice> last_choices_;
};

class SplitDevice : public Device {
 public:
  explicit SplitDevice(std::vector<DeviceShare> shares) : shares_(std::move(shares)) {
    description_ = {.kind = DeviceKind::kDiscreteGpu, .step_rows = std::numeric_limits<int>::max()};
    for (const auto& [device, layers] : shares_) {
      const DeviceDescription& part = device->description();
      description_.id += formatted("{}{}", layers_ > 0 ? "," : "", part.id);
      description_.name +=
          formatted("{}{} layer{} on {}", layers_ > 0 ? ", " : "", layers, layers == 1 ? "" : "s", part.name);
      description_.kind = std::max(description_.kind, part.kind);
      description_.step_rows = std::min(description_.step_rows, part.step_rows);
      layers_ += layers;
    }
  }

  const DeviceDescription& description() const override { return description_; }

  // What can be spread over the layers before one device is full.
  int64_t free_memory() const override {
    int64_t bytes = std::numeric_limits<int64_t>::max();
    for (const auto& [device, layers] : shares_)
      bytes = std::min(bytes, device->free_memory() / layers * layers_);
    return bytes;
  }

  std::function<double()> bandwidth_probe() override {
    std::vector<std::pair<std::function<double()>, int>> probes;
    probes.reserve(shares_.size());
    for (const auto& [device, layers] : shares_) probes.emplace_back(device->bandwidth_probe(), layers);
    return [probes, total = layers_] {
      double seconds = 0;
      for (const auto& [probe, layers] : probes) seconds += layers / probe();
      return total / seconds;
    };
  }

  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    return std::make_unique<SplitRunner>(program, precision, shares_);
  }

 private:
  std::vector<DeviceShare> shares_;
  DeviceDescription description_;
  int layers_ = 0;
};

struct Usage {
  std::set<int> weights, cache_layers;
};

Usage usage_of(const Program& program, int first_layer, int end_layer) {
  Usage usage;
  for (const Plan& plan : program.plans)
    for (size_t index = 0; index < plan.ops.size(); ++index)
      if (plan.layers[index] >= first_layer && plan.layers[index] < end_layer)
        visit_indices(
            plan.ops[index], [](int) {}, [&](int weight) { usage.weights.insert(weight); },
            [&](int layer) { usage.cache_layers.insert(layer); });
  return usage;
}

// Room for the layers' weights, for a step's activations, and for a cache of a useful size.
bool has_room(const Program& program, Precision precision, int64_t free, int first_layer, int end_layer) {
  constexpr int64_t kCacheTokens = 4096, kActivationBytes = 384 << 20;
  int64_t weights = 0;
  for (const int weight : usage_of(program, first_layer, end_layer).weights)
    weights += program.weights[weight].bytes();
  const int64_t cache = kCacheTokens * cache_bytes_per_token(program, precision, first_layer, end_layer);
  return weights + weights / 25 + std::min(cache + kActivationBytes, free / 4) <= free;
}

}  // namespace

std::unique_ptr<Device> split_device(std::vector<DeviceShare> shares) {
  return shares.size() == 1 ? std::move(shares.front().device)
                            : std::make_unique<SplitDevice>(std::move(shares));
}

int64_t cache_bytes_per_token(const Program& program, Precision precision, int first_layer, int end_layer) {
  int64_t bytes = 0;
  for (const int index : usage_of(program, first_layer, end_layer).cache_layers) {
    const CacheLayer& layer = program.cache_layers[index];
    const int head =
        layer.eight_bit ? layer.head_dim + 4 : layer.head_dim * (precision == Precision::kFloat32 ? 4 : 2);
    bytes += int64_t(2) * layer.kv_heads * head;
  }
  return bytes;
}

std::vector<DeviceShare> share_layers(const Program& program, Precision precision,
                                      std::vector<std::unique_ptr<Device>> devices,
                                      std::optional<int> gpu_layers, const DeviceOptions& options,
                                      int64_t reserved) {
  const int layers = layer_count(program);
  const auto is_cpu = [](const DeviceShare& share) {
    return share.device->description().kind == DeviceKind::kCpu;
  };
  std::vector<DeviceShare> shares;
  std::vector<int64_t> free;
  for (auto& device : devices) {
    free.push_back(device->free_memory() - reserved);
    shares.push_back({std::move(device)});
  }
  // The listed devices take the last layers, so that the head is among them.
  const auto all_fit = [&] {
    for (int index = int(shares.size()) - 1, end = layers; index >= 0; end -= shares[index--].layers)
      if (shares[index].layers > 0 && !is_cpu(shares[index]) &&
          !has_room(program, precision, free[index], end - shares[index].layers, end))
        return false;
    return true;
  };
  // The usual case, in one look.
  shares.front().layers = layers;
  if (shares.size() == 1 && (is_cpu(shares.front()) || (!gpu_layers && all_fit()))) return shares;
  shares.front().layers = 0;

  const int wanted = std::min(gpu_layers.value_or(layers), layers);
  int placed = 0;
  for (int before = -1; placed > before;) {
    before = placed;
    for (DeviceShare& share : shares) {
      if (placed == wanted || (gpu_layers && is_cpu(share))) continue;
      ++share.layers;
      if (gpu_layers || all_fit()) {
        ++placed;
      } else {
        --share.layers;
      }
    }
  }
  if (placed < layers) {
    auto host = std::ranges::find_if(shares, is_cpu);
    if (host == shares.end()) host = shares.insert(shares.begin(), {cpu::open({.threads = options.threads})});
    host->layers += layers - placed;
  }
  std::erase_if(shares, [](const DeviceShare& share) { return share.layers == 0; });
  return shares;
}

}  // namespace plancha
