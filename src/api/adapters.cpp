#include "api/adapters.h"

#include <algorithm>

#include "api/arrays.h"
#include "base/error.h"
#include "checkpoint/hub.h"
#include "models/adapter.h"

namespace plancha {

void load_adapters(models::Network& network, const Checkpoint& checkpoint, const LoadOptions& options) {
  std::vector<models::Adapter> adapters;
  const size_t count = options.lora.size() + (checkpoint.adapter.empty() ? 0 : 1);
  if (count > 1 && (!network.generates() || network.hearing))
    fail(ErrorKind::kUnsupported, "only a language model can choose among several adapters");
  if (count > kMaxExperts) fail(ErrorKind::kUnsupported, "a model can have at most {} adapters", kMaxExperts);
  if (!checkpoint.adapter.empty())
    adapters.push_back(models::read_adapter(checkpoint.name, checkpoint.adapter, checkpoint));
  for (const std::string& given : options.lora) {
    std::error_code unreadable;
    const size_t sign = std::filesystem::exists(given, unreadable) ? given.npos : given.find('=');
    const std::string name = given.substr(0, sign),
                      place = sign == given.npos ? given : given.substr(sign + 1);
    if (name.empty() || place.empty())
      fail(ErrorKind::kInvalidArgument, "lora must be ADAPTER or NAME=ADAPTER, not '{}'", given);
    if (std::ranges::contains(adapters, name, &models::Adapter::name))
      fail(ErrorKind::kInvalidArgument, "two adapters are named {}", name);
    const OpenOptions access{.offline = options.local_files_only,
                             .progress = file_progress(options.progress),
                             .check =
                                 [&](const Checkpoint& stored) {
                                   if (!stored.config.has("adapter.type"))
                                     fail(ErrorKind::kUnsupported, "{} is a whole model, not an adapter",
                                          place);
                                 },
                             .hub = {options.cache_dir, options.token}};
    adapters.push_back(models::read_adapter(name, locate_model(place, access).path, checkpoint));
  }
  models::add_adapters(network, adapters);
}

}  // namespace plancha
