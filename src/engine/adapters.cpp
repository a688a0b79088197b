#include "engine/adapters.h"

#include <algorithm>

#include "base/error.h"

namespace plancha::engine {

int find_adapter(const models::Network& network, const std::optional<std::string>& name) {
  if (!name || name->empty()) return name ? kNoAdapter : 0;
  const auto found = std::ranges::find(network.adapters, *name);
  if (found != network.adapters.end()) return int(found - network.adapters.begin());
  fail(ErrorKind::kInvalidArgument, "no adapter '{:.200}' was loaded with the model{}{}", *name,
       network.adapters.empty() ? "" : "; these were: ", join(network.adapters, ", "));
}

void lay_out_adapters(Batch& batch, const Step& step, const models::Network& network) {
  const auto adapted = [](const Slice& slice) { return slice.sequence->job.adapter != kNoAdapter; };
  if (network.adapters.empty() || std::ranges::none_of(step.slices, adapted)) return;
  std::vector<float> of_tokens, of_outputs;
  for (size_t i = 0; i < step.slices.size(); ++i) {
    constexpr RouteRow kRow{1};
    std::array<float, kRow.width()> route{float(step.slices[i].sequence->job.adapter)};
    route[kRow.weight(0)] = 1;
    for (int row = 0; row < batch.spans[i].length; ++row)
      of_tokens.insert(of_tokens.end(), route.begin(), route.end());
    for (int row = 0; row < step.slices[i].outputs; ++row)
      of_outputs.insert(of_outputs.end(), route.begin(), route.end());
  }
  batch.plan += network.adapted_plans;
  batch.inputs.push_back(std::move(of_tokens));
  batch.inputs.push_back(std::move(of_outputs));
}

}  // namespace plancha::engine
