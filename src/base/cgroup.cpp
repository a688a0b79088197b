#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

#include "base/arithmetic.h"

namespace plancha {
namespace {

namespace fs = std::filesystem;

bool lists(const std::string& list, const std::string& item) {
  return ("," + list + ",").contains("," + item + ",");
}

// Lines read ID:CONTROLLERS:GROUP. Version 2's names no controller.
std::optional<fs::path> group_of(const fs::path& process, const std::string& controller) {
  std::ifstream file(process / "cgroup");
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);)
    if (lists(controllers, controller)) return group;
  return std::nullopt;
}

// The folders of the process's group and of those above it, as far as they are mounted.
std::vector<fs::path> folders_of(const fs::path& process, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped, root, place, type, options;
    fields >> skipped >> skipped >> skipped >> root >> place;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type != "cgroup2" && (type != "cgroup" || !lists(options, controller))) continue;
    const auto group = group_of(process, type == "cgroup2" ? "" : controller);
    if (!group) continue;
    folders.emplace_back(place);
    // A container's mount starts at its own group.
    for (const fs::path& part : group->lexically_relative(root)) {
      if (part == "." || part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

void lower(std::optional<int64_t>& least, int64_t value) { least = std::min(value, least.value_or(value)); }

}  // namespace

ControlGroups::ControlGroups(const fs::path& process)
    : cpu_(folders_of(process, "cpu")), memory_(folders_of(process, "memory")) {}

std::optional<int64_t> ControlGroups::cores() const {
  std::optional<int64_t> least;
  for (const fs::path& folder : cpu_) {
    int64_t quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
    int64_t period = read_number(folder / "cpu.cfs_period_us").value_or(0);
    std::ifstream(folder / "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) lower(least, ceil_div(quota, period));
  }
  return least;
}

std::optional<int64_t> ControlGroups::free_memory() const {
  constexpr int64_t kUnlimited = int64_t(1) << 62;  // version 1 writes nearly 2^63 for none
  std::optional<int64_t> least;
  for (const fs::path& folder : memory_) {
    const auto statistic = [&](const char* key) { return read_number(folder / "memory.stat", key); };
    if (const auto limit = read_number(folder / "memory.max"))
      lower(least, *limit - statistic("anon").value_or(0) - statistic("shmem").value_or(0));
    // This one also counts the groups above that a container cannot see.
    if (const int64_t limit =
            statistic("hierarchical_memory_limit")
                .value_or(read_number(folder / "memory.limit_in_bytes").value_or(kUnlimited));
        limit < kUnlimited)
      lower(least, limit - statistic("total_rss").value_or(0) - statistic("total_shmem").value_or(0));
  }
  return least;
}

std::optional<int64_t> read_number(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace plancha
