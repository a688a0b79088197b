#include <cmath>

#include "backends/cpu/cpu.h"
#include "backends/gpu/glsl/cache_file.h"
#include "backends/gpu/glsl/tuning.h"
#include "backends/self_check.h"
#include "backends/sketch.h"
#include "backends/vulkan/gpu.h"
#include "backends/vulkan/real_device.h"
#include "base/error.h"

// Forced limits, the redo after an overflow, long contexts and the files kept between runs.
namespace plancha::test {
namespace {

constexpr double kFloat32 = 1e-5, kFloat16 = 4e-3;

class Runs : public RealDeviceTest {
 protected:
  /// Keeps two steps in flight, and compares their first wanted value with the CPU's in float32.
  void expect_right(const std::vector<Batch>& batches, double tolerance, int pages = 0) {
    const Precision precision = tolerance == kFloat32 ? Precision::kFloat32 : Precision::kAuto;
    const auto ours = open_device(id_).device->load(sketch_.program, precision),
               cpu = cpu::open({.threads = 1})->load(sketch_.program, Precision::kFloat32);
    for (Runner* runner : {ours.get(), cpu.get()}) runner->grow_cache(pages);
    ours->submit(batches[0]);
    for (size_t i = 0; i < batches.size(); ++i) {
      if (i + 1 < batches.size()) ours->submit(batches[i + 1]);
      cpu->submit(batches[i]);
      const StepResult actual = ours->wait(), expected = cpu->wait();
      if (batches[i].wanted.empty()) continue;
      double error = 0, size = 0;
      for (size_t j = 0; j < expected.values[0].size(); ++j) {
        const double right = expected.values[0][j];
        error += std::pow(actual.values[0][j] - right, 2), size += right * right;
      }
      EXPECT_LT(std::sqrt(error / size), tolerance) << "step " << i;
    }
  }

  /// For one step of 100 rows.
  auto most_submissions(const std::string& settings, Value out) {
    set(settings);
    expect_right({sketch_.batch({{0, 100}}, {out})}, kFloat32);
    return std::ranges::max(driver_.take().submissions);
  }

  vulkan::Capabilities capabilities() const {
    auto devices = vulkan::find_devices(vulkan::environment_settings());
    std::erase_if(devices, [](const auto& it) { return !it.missing.empty(); });
    return devices.at(std::stoi(id_.substr(id_.find(':') + 1)));
  }

  void damage(const std::string& kind) const {
    const std::string file = folder_ + "/plancha/" + capabilities().identity + "." + kind;
    std::filesystem::resize_file(file, std::filesystem::file_size(file) - 1);
  }

  Sketch sketch_;
};

// Other tests fail on what the layers print, which proves nothing unless they are on.
TEST_F(Runs, ValidationLayersThatAreAskedForPrintWhatIsWrong) {
  if (!environment("VK_INSTANCE_LAYERS")) GTEST_SKIP() << "VK_INSTANCE_LAYERS is not set";
  const vulkan::Gpu gpu(capabilities());
  vulkan::Owned<VkFence> fence(gpu.device(), vulkan::vk().DestroyFence);
  testing::internal::CaptureStdout();
  fence.create(vulkan::vk().CreateFence,
               VkFenceCreateInfo{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, nullptr, 0x80},
               "creating a fence with an unknown flag");
  EXPECT_THAT(testing::internal::GetCapturedStdout(), testing::HasSubstr("VUID-"));
}

TEST_F(Runs, ATensorPastTheAllocationLimitIsSplitAndWorkgroupsAreFolded) {
  set("allocation_bytes=1048576,workgroups=20,threads=128,shared_bytes=16384");
  constexpr int kRows = 2100, kTokens = 45;
  const Weight table = sketch_.matrix(Format::kF32, kRows, 256);
  const Value out = sketch_.linear({.in = sketch_.embed({.tokens = table}), .segments = {{table}}});
  Batch batch = sketch_.batch({{0, kTokens}}, {out});
  for (int row = 0; row < kTokens; ++row) batch.tokens[row] = kRows - 1 - row * 47;
  expect_right({batch}, kFloat32);
  const Driver::Record record = driver_.take();
  EXPECT_LE(record.largest_allocation, 1 << 20);
  EXPECT_LE(record.most_workgroups, 20U);
}

TEST_F(Runs, AStackPastTheAllocationLimitIsRefused) {
  set("allocation_bytes=1048576");
  const Experts::Stack stack{sketch_.matrix(Format::kF32, 5 * 256, 256)};
  sketch_.experts({.in = sketch_.input(256),
                   .route = sketch_.input(4),
                   .count = 5,
                   .chosen = 1,
                   .up = stack,
                   .down = stack});
  EXPECT_THAT([&] { open_device(id_).device->load(sketch_.program, Precision::kFloat32); },
              fails_with(ErrorKind::kUnsupported, "in one piece"));
}

TEST_F(Runs, AnInputLargerThanSharedMemory) {
  set("threads=128,shared_bytes=16384");
  const Value out = sketch_.linear(sketch_.norm(sketch_.input(6144)), Format::kQ4_0, 40);
  expect_right({sketch_.batch({{0, 3}}, {out})}, kFloat32);
}

TEST_F(Runs, MemoryPastTheBudgetIsAnErrorThatLeavesTheRunnerUsable) {
  set("memory_bytes=4000000");
  sketch_.cache_layer({1, 32});
  const auto runner = open_device(id_).device->load(sketch_.program, Precision::kAuto);
  EXPECT_THAT([&] { runner->grow_cache(1000); }, fails_with(ErrorKind::kOutOfMemory, "out of GPU memory"));
  EXPECT_NO_THROW(runner->grow_cache(100));
}

TEST_F(Runs, ALongContextTakesMemoryInProportion) {
  constexpr int kChunk = 2000;
  const int layer = sketch_.cache_layer({1, 32});
  sketch_.rope_store({.in = sketch_.input(64), .heads = 0, .cache_layer = layer});
  sketch_.program.plans.emplace_back();
  const Value queries = sketch_.rope_store({.in = sketch_.input(96), .heads = 1, .cache_layer = layer});
  const Value out =
      sketch_.attention({.queries = queries, .heads = 1, .cache_layer = layer, .mask = Mask::kCausal});
  std::vector<int64_t> bytes;
  for (const int context : {4000, 40000}) {
    Pages pages(context / kPageTokens + 1);
    Span span;
    std::vector<Batch> batches;
    while (span.start + span.length < context)
      batches.push_back(sketch_.batch({pages.advance(span, kChunk)}, {}));
    batches.push_back(sketch_.batch({pages.advance(span, 1)}, {out}, 1));
    expect_right(batches, kFloat32, pages.count());
    bytes.push_back(driver_.take().allocated);
  }
  EXPECT_LT(bytes[1] - bytes[0], 1.05 * 36000 * 64 * sizeof(float));
}

TEST_F(Runs, OneLongProductIsCutIntoSeveralSubmissions) {
  const Value out = sketch_.linear(sketch_.input(128), Format::kF32, 1000);
  EXPECT_GT(most_submissions("submission_us=1", out), most_submissions("submission_us=1000000", out) + 3);
}

TEST_F(Runs, ExpertsAreCutIntoSeveralSubmissions) {
  const Value in = sketch_.input(128);
  const Value route = sketch_.route({.in = in, .router = sketch_.matrix(Format::kF32, 5, 128), .chosen = 2});
  const Experts::Stack stack{sketch_.matrix(Format::kF32, 5 * 128, 128)};
  const Value out =
      sketch_.experts({.in = in, .route = route, .count = 5, .chosen = 2, .up = stack, .down = stack});
  EXPECT_GT(most_submissions("submission_us=1", out), most_submissions("submission_us=1000000", out) + 3);
}

TEST_F(Runs, AnActivationPastFloat16IsComputedAgain) {
  if (capabilities().tiers.back() < vulkan::Tier::kMatrix) GTEST_SKIP() << "only the matrix tiers write f16";
  const Value out = sketch_.linear(sketch_.linear(sketch_.input(128), Format::kF16, 128), Format::kF16, 16);
  std::vector<size_t> fences;
  for (const int overflowing : {-1, 0, 1}) {
    std::vector<Batch> batches(3, sketch_.batch({{0, 16}}, {out}));
    if (overflowing >= 0) batches[overflowing].inputs[0] = sketch_.normal(int64_t(16) * 128, 1e6F);
    expect_right(batches, kFloat16);
    fences.push_back(driver_.take().submissions.size());
  }
  EXPECT_THAT(fences, testing::ElementsAre(testing::_, testing::Gt(fences[0]), testing::Gt(fences[0])));
}

TEST_F(Runs, TheSelfCheckCatchesKernelsThatDoNothing) {
  vulkan::vk().CreateComputePipelines = [](auto...) { return VK_SUCCESS; };
  vulkan::vk().CmdBindPipeline = [](auto...) {};
  vulkan::vk().CmdDispatch = [](auto...) {};
  EXPECT_THAT(self_check(*open_device(id_).device), testing::HasSubstr("its logits are off by"));
}

TEST_F(Runs, ADamagedOrUnwritablePipelineCacheIsIgnored) {
  const auto bytes_read = [&] { return open_device(id_), driver_.take().cached_pipeline_bytes; };
  EXPECT_EQ(bytes_read(), 0U);
  EXPECT_GT(bytes_read(), 0U);
  damage("pipelines");
  EXPECT_EQ(bytes_read(), 0U);
  EXPECT_GT(bytes_read(), 0U);
  const Variable nowhere("XDG_CACHE_HOME", "/dev/null");
  EXPECT_EQ(bytes_read(), 0U);
}

TEST_F(Runs, TunedLaunchesAreUsedUnlessDamagedOrPastTheLimits) {
  set("tune_tokens=1,tune_candidates=2");
  const Value out = sketch_.linear(sketch_.input(1024), Format::kF16, 512);
  const auto kernels = [&] {
    driver_.take();
    expect_right({sketch_.batch({{0, 1}}, {out})}, kFloat16);
    return driver_.take().pipelines;
  };
  const auto by_rule = kernels();
  EXPECT_EQ(open_device(id_).device->load(sketch_.program, Precision::kAuto)->tune(), 1);

  const gpu::Matrix matrix{{Format::kF16, 1024}, false, 512 / gpu::kGroupRows};
  const glsl::Problem problem{glsl::Method::kMatvec, matrix, 1, 512};
  const auto all = glsl::candidates(capabilities(), problem);
  EXPECT_THAT(all, testing::Contains(glsl::read_tuning(capabilities()).at(problem.name())));
  // Either may have won, so the other is made the winner.
  const glsl::Launch other = *std::ranges::find_if(all, [&](auto& it) { return it.depth != all[0].depth; });
  const auto save = [&](int threads) {
    glsl::write_cache_file(capabilities(), "tuning",
                           formatted("{} {} {} {} {} {} {}\n", problem.name(), threads, other.rows,
                                     other.tokens, other.row_workers, other.depth, other.splits));
  };
  save(other.threads);
  EXPECT_NE(kernels(), by_rule);
  damage("tuning");
  EXPECT_EQ(kernels(), by_rule);
  save(1 << 20);
  EXPECT_EQ(kernels(), by_rule);
}

}  // namespace
}  // namespace plancha::test
