#include "backends/vulkan/gpu.h"
#include "backends/vulkan/support.h"
#include "backends/vulkan/vulkan.h"
#include "base/error.h"

// Which device, tier and memory are chosen, among pretended cards.
namespace plancha::test {
namespace {

using testing::HasSubstr;
using vulkan::vk;

using Choosing = IsolatedTest;

Card with_memory(Card card, VkDeviceSize gibibytes) {
  card.heaps[0].size = gibibytes << 30;
  return card;
}

std::string chosen(std::string_view name = "auto") {
  const OpenedDevice opened = open_device(name);
  const DeviceDescription& device = opened.device->description();
  return device.kind == DeviceKind::kCpu ? "cpu: " + opened.reason : device.name;
}

vulkan::Capabilities only_device() { return vulkan::find_devices(vulkan::environment_settings()).at(0); }

TEST_F(Choosing, ADiscreteGpuBeatsALargerIntegratedOneUnlessAnIndexIsGiven) {
  const PretendedCards cards({with_memory(profile("intel_iris_xe"), 32),
                              with_memory(profile("nvidia_pascal"), 6),
                              with_memory(profile("radv_gcn"), 12)});
  EXPECT_EQ(chosen(), "radv_gcn");
  EXPECT_EQ(chosen("vulkan:1"), "nvidia_pascal");
  const Variable first("VK_GPU_INDEX", "0");
  EXPECT_EQ(chosen(), "intel_iris_xe");
  for (const char* wrong : {"3", "-1", "one"}) {
    const Variable index("VK_GPU_INDEX", wrong);
    EXPECT_THAT([] { chosen(); }, fails_with(ErrorKind::kNotFound, "the last is vulkan:2"));
  }
}

TEST_F(Choosing, ASoftwareDriverIsUsedOnlyOnPurpose) {
  Card software = profile("least_narrow");
  software.kind = uint32_t(DeviceKind::kSoftwareGpu);
  const PretendedCards cards({software});
  EXPECT_EQ(chosen(), "cpu: Vulkan has only a software driver");
  EXPECT_THAT([] { chosen("vulkan"); }, fails_with(ErrorKind::kNotFound, "only a software driver"));
  EXPECT_EQ(chosen("vulkan:0"), software.name);
  const Variable allowed("ALLOW_CPU_VULKAN", "1");
  EXPECT_EQ(chosen(), software.name);
}

TEST_F(Choosing, TheCpuTakesOverWithTheReason) {
  Card old = profile("radv_gcn"), lacking = profile("moltenvk");
  old.version = VK_API_VERSION_1_1;
  lacking.memory_model = false;
  for (const auto& [card, reason] : {std::pair(old, "cpu: radv_gcn lacks Vulkan 1.2"),
                                     {lacking, "cpu: moltenvk lacks the Vulkan memory model"}}) {
    const PretendedCards cards({card});
    EXPECT_EQ(chosen(), reason);
  }
  const PretendedCards cards({profile("radv_gcn")});
  vk().CreateDevice = [](auto...) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; };
  EXPECT_EQ(chosen(), "cpu: out of GPU memory while opening the GPU");
  EXPECT_THAT([] { chosen("vulkan:0"); }, fails_with(ErrorKind::kOutOfMemory, "opening the GPU"));
  vk().EnumeratePhysicalDevices = [](auto...) { return VK_ERROR_INITIALIZATION_FAILED; };
  EXPECT_EQ(chosen(), "cpu: Vulkan lists no device");
  vk() = {.problem = "the Vulkan loader is not installed"};
  EXPECT_EQ(chosen(), "cpu: the Vulkan loader is not installed");
  EXPECT_THAT([] { chosen("vulkan:0"); }, fails_with(ErrorKind::kNotFound, "loader is not installed"));
}

TEST_F(Choosing, OneGpuUnderTwoDriversIsListedOnce) {
  Card better = profile("radv_rdna3"), lesser = profile("amd_windows");
  better.uuid = lesser.uuid = 1;
  Card unusable = better;
  unusable.memory_model = false;
  const auto names = [](std::vector<Card> listed) {
    const PretendedCards cards(std::move(listed));
    std::string found;
    for (const DeviceDescription& it : vulkan::survey().devices) found += it.name + " ";
    return found;
  };
  EXPECT_EQ(names({better, lesser}), "radv_rdna3 ");
  EXPECT_EQ(names({lesser, better}), "radv_rdna3 ");
  EXPECT_EQ(names({lesser, unusable}), "amd_windows ");
  EXPECT_EQ(names({better, better}), "radv_rdna3 radv_rdna3 ") << "twin cards may report one identifier";
}

TEST_F(Choosing, EachProfileGetsItsTier) {
  if (!PLANCHA_MATRIX_KERNELS) GTEST_SKIP() << "this build has no matrix tiers";
  ASSERT_FALSE(profiles().empty());
  for (const Card& card : profiles()) {
    const PretendedCards cards({card});
    EXPECT_EQ(vulkan::survey().devices.at(0).tiers.back(), card.tier) << card.name;
  }
}

TEST_F(Choosing, QuirksOverruleWhatADriverReports) {
  Card rdna2 = profile("amd_windows");
  rdna2.mixed_dot = 0;
  const PretendedCards cards({rdna2});
  EXPECT_EQ(only_device().tiers.back(), vulkan::Tier::kInt8);
  EXPECT_LE(only_device().largest_allocation, 1 << 30);
  for (const uint32_t version : {535, 580}) {
    Card nvidia = profile("nvidia_rtx");
    nvidia.driver_version = version << 22;
    const PretendedCards others({nvidia});
    EXPECT_EQ(only_device().quirks.orderly, version == 580);
  }
}

TEST_F(Choosing, WeightsAvoidASmallBarHeapAndStayWithinTheBudget) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                  kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                            VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  Card card = profile("radv_gcn");
  card.heaps.insert(card.heaps.end(), {{256 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {32ULL << 30, 0}});
  card.types = {
      {kLocal | kMapped, 1}, {kMapped, 2}, {kLocal, 0}, {kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 2}};
  card.budget = 100 << 20;
  const PretendedCards cards({card});
  static uint32_t type = 0;
  vk().AllocateMemory = [](VkDevice, const VkMemoryAllocateInfo* info, auto...) {
    return type = info->memoryTypeIndex, VK_SUCCESS;
  };
  using Place = vulkan::Buffer::Place;
  vulkan::Gpu gpu(only_device());
  EXPECT_EQ(gpu.free_memory(), 100 << 20);
  EXPECT_THAT([&] { vulkan::Buffer(gpu, 101 << 20, Place::kDevice); },
              fails_with(ErrorKind::kOutOfMemory, "100 MiB are free"));
  const vulkan::Buffer weights(gpu, 1 << 20, Place::kDevice);
  EXPECT_EQ(type, 2U);
  const vulkan::Buffer results(gpu, 1 << 20, Place::kHost);
  EXPECT_EQ(type, 3U);
}

// As AMD's own driver reports an APU: what the firmware set aside, the host's share, and a window.
TEST_F(Choosing, AnIntegratedGpuFillsItsLocalHeapAndThenTheOthers) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                  kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                            VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  Card card = profile("amd_windows");
  card.kind = uint32_t(DeviceKind::kIntegratedGpu);
  card.heaps = {{768 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
                {15ULL << 30, 0},
                {256 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}};
  card.types = {{kLocal, 0}, {kMapped, 1}, {kLocal | kMapped, 2}};
  const PretendedCards cards({card});
  static std::vector<uint32_t> types;
  vk().AllocateMemory = [](VkDevice, const VkMemoryAllocateInfo* info, auto...) {
    return types.push_back(info->memoryTypeIndex), VK_SUCCESS;
  };
  vulkan::Gpu gpu(only_device());
  EXPECT_EQ(gpu.free_memory(), int64_t(16) << 30);
  const vulkan::Buffer first(gpu, 512 << 20, gpu::Place::kDevice),
      second(gpu, 512 << 20, gpu::Place::kDevice);
  EXPECT_THAT(types, testing::ElementsAre(0, 1));
  EXPECT_EQ(gpu.free_memory(), int64_t(15) << 30);
}

TEST_F(Choosing, SettingsOnlyLowerLimitsAndRefuseWhatIsUnknown) {
  const PretendedCards cards({profile("amd_windows")});
  const Variable settings("PLANCHA_VULKAN", "threads=300,shared_bytes=99999,float16=0,dot=0");
  EXPECT_EQ(only_device().threads, 256);
  EXPECT_EQ(only_device().shared_bytes, 32768);
  EXPECT_EQ(only_device().tiers, std::vector{vulkan::Tier::kPortable});
  for (const auto& [text, words] : {std::pair("dot=0,overlapp=1", "no setting 'overlapp'"),
                                    {"overlap", "from 0 to 1"},
                                    {"workgroups=0", "not '0'"},
                                    {"memory_bytes=2GB", "not '2GB'"}}) {
    const Variable wrong("PLANCHA_VULKAN", text);
    EXPECT_THAT([] { chosen(); }, fails_with(ErrorKind::kInvalidArgument, words));
  }
}

class SelfChecks : public IsolatedTest {
 protected:
  /// The tier in use, where `act` is what the check does in the int8 tier.
  std::string open(const std::function<std::string()>& act, const std::string& tier = "") {
    checks_ = 0;
    return vulkan::open(0, {.tier = tier}, check_by(act))->description().tiers.back();
  }
  Check check_by(const std::function<std::string()>& act) {
    return [=, this](Device& device) {
      return ++checks_, device.description().tiers.back() == "int8" ? act() : "";
    };
  }
  static std::string passes() { return ""; }
  static std::string is_wrong() { return "it is wrong"; }

  int checks_ = 0;

 private:
  PretendedCards cards_{{profile("nvidia_pascal")}};
  Variable defaults_{"PLANCHA_VULKAN", ""};
};

TEST_F(SelfChecks, AWrongTierIsDroppedWithAMessageUntilItIsCheckedAgain) {
  for (const int checks : {2, 0}) {
    EXPECT_THAT(log_of([&] { EXPECT_EQ(open(is_wrong), "portable"); }),
                HasSubstr("not using tier int8 of nvidia_pascal: it is wrong"));
    EXPECT_EQ(checks_, checks);
  }
  EXPECT_THAT([&] { open(is_wrong, "int8"); }, fails_with(ErrorKind::kDevice, "fails its self-check"));
  EXPECT_EQ(vulkan::check_tiers(0, check_by(passes)).size(), 2U);
  EXPECT_EQ(open(is_wrong), "int8");
}

TEST_F(SelfChecks, AnErrorDropsATierForOneRunOnly) {
  const auto loses = []() -> std::string { fail(ErrorKind::kDevice, "the GPU was lost"); };
  EXPECT_THAT(log_of([&] { EXPECT_EQ(open(loses), "portable"); }), HasSubstr("the GPU was lost"));
  EXPECT_EQ(open(passes), "int8");
}

TEST_F(SelfChecks, AnotherDriverOtherSettingsOrADamagedFileAreCheckedAnew) {
  const auto checks = [&] { return open(passes), checks_; };
  EXPECT_EQ(checks(), 1);
  EXPECT_EQ(checks(), 0);
  for (const auto& file : std::filesystem::directory_iterator(folder_ + "/plancha"))
    std::filesystem::resize_file(file, file.file_size() + 1);
  EXPECT_EQ(checks(), 1);
  const Variable settings("PLANCHA_VULKAN", "threads=128");
  EXPECT_EQ(checks(), 1);
  Card updated = profile("nvidia_pascal");
  ++updated.driver_version;
  const PretendedCards cards({updated});
  EXPECT_EQ(checks(), 1);
}

}  // namespace
}  // namespace plancha::test
