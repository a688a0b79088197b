#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// A step as a list of kernel dispatches, and the order between them that their reads and writes call for.
namespace plancha::gpu {

/// Kernels may read this far past a buffer's end, and ignore what they find.
constexpr int64_t kSlackBytes = 256;

enum class Space {
  kArena,    // activations and scratch
  kTables,   // the step's tables on the device
  kResults,  // on the host
  kNone,     // stands for memory that is reached through tables, such as a cache layer
};

/// A range of memory that dispatches name by its index.
struct Region {
  Space space;
  int64_t bytes = 0, offset = 0;
};

/// One kernel with its compile-time constants. Names are string literals.
struct Kernel {
  struct Constant {
    std::string_view name;
    uint32_t value;
    Constant(std::string_view name, int64_t value) : name(name), value(uint32_t(value)) {}
    auto operator<=>(const Constant&) const = default;
  };
  std::string_view name;
  std::vector<Constant> constants;
  const std::vector<uint32_t>* custom = nullptr;  // a user's code, which takes no part in overlapping
  auto operator<=>(const Kernel&) const = default;
};

struct Dispatch {
  enum class Access { kNone, kRead, kWrite };
  /// A number, or with a buffer the address `value` bytes into it.
  struct Argument {
    std::string_view name;
    uint64_t value;
    int buffer = -1;
    Access access = Access::kNone;
  };

  std::string label;  // for profiles
  Kernel kernel;
  std::array<int, 3> workgroups{1, 1, 1};
  std::vector<Argument> arguments;
  int tickets = 0;             // counters for workgroups that hand their parts to the last one
  bool shares_output = false;  // it writes other elements of the same buffers as the dispatch before
  bool looks_back = false;     // it starts some of its work once the stage before the last has ended
  double work = 0;             // seconds at a teraflop and 100 GB/s
  int stage = 0;

  Dispatch& constants(std::initializer_list<Kernel::Constant> more) {
    kernel.constants.insert(kernel.constants.end(), more);
    return *this;
  }
  Dispatch& set(std::string_view name, std::integral auto value) { return add({name, uint64_t(value)}); }
  Dispatch& set(std::string_view name, float value) { return add({name, std::bit_cast<uint32_t>(value)}); }
  Dispatch& reads(std::string_view name, int buffer, int64_t offset = 0) {
    return add({name, uint64_t(offset), buffer, Access::kRead});
  }
  /// Covers reading too.
  Dispatch& writes(std::string_view name, int buffer, int64_t offset = 0) {
    return add({name, uint64_t(offset), buffer, Access::kWrite});
  }
  int64_t workgroup_count() const { return int64_t(workgroups[0]) * workgroups[1] * workgroups[2]; }

 private:
  Dispatch& add(const Argument& argument) {
    arguments.push_back(argument);
    return *this;
  }
};

/// Dispatches of one stage may run at once; a stage starts when the one before has ended.
struct Schedule {
  std::vector<Region> buffers;
  std::vector<Dispatch> dispatches;
  std::vector<size_t> pauses;  // for the host, before these dispatches
  int stages = 0;
  int64_t arena_bytes = 0;
  bool overlaps = false;           // dispatches wait on counters instead of barriers
  double work = 0, most_work = 0;  // of all the dispatches, and that one submission may hold

  int add_buffer(const Region& buffer);
  void pause() { pauses.push_back(dispatches.size()); }
  /// Finds the stages, then places the arena's buffers so that two share bytes only across stages.
  void arrange();
};

}  // namespace plancha::gpu
