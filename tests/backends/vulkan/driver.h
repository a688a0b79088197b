#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <set>

#include "backends/vulkan/api.h"

namespace plancha::test {

/// While it exists, calls to the real driver are watched, and made to fail on request. The device and its
/// compiled kernels stay open underneath, so that hundreds of runs take seconds.
class Driver {
 public:
  Driver();
  ~Driver();
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// After `successes` more calls, every call of `function` gives `result`. A lost device fails all work.
  void fail(std::string function, int successes, VkResult result);
  /// Has the dispatch after `successes` more wait for a workgroup that does not exist.
  void stall(int successes) { fail("CmdPushConstants", successes, VK_TIMEOUT); }
  /// Ends the fault, and returns whether it struck.
  bool heal();

  struct Record {
    int objects = 0;  // made and not destroyed
    int64_t allocated = 0, largest_allocation = 0;
    uint32_t most_workgroups = 0;
    size_t cached_pipeline_bytes = 0;  // given to the last pipeline cache
    std::set<VkPipeline> pipelines;    // that were bound
    std::vector<int> submissions;      // for each fence
    int unfenced = 0, in_flight = 0, most_in_flight = 0;
  };
  /// What has been seen since the last call, but for the count of objects, which carries on.
  Record take();

  std::chrono::milliseconds delay{};  // of each wait

 private:
  template <auto kFunction, class Result, class... Arguments>
  static Result watched(Arguments... arguments);
  template <class Act>
  static auto locked(const Act& act);
  VkResult fault_of(std::string_view function);

  vulkan::Api real_ = vulkan::vk();
  std::mutex mutex_;
  Record record_;
  std::string failing_;
  int successes_ = 0;
  VkResult result_ = VK_SUCCESS;
};

}  // namespace plancha::test
