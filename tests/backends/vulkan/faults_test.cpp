#include "api/loading.h"
#include "backends/vulkan/real_device.h"

// A whole model meets the driver's faults.
namespace plancha::test {
namespace {

using testing::HasSubstr;

class Faults : public RealDeviceTest {
 protected:
  Model load() const {
    const LoadOptions options{.device = id_, .dtype = "float32", .prompt_lookup = false};
    return Model(std::make_shared<LoadedModel>(checkpoint_, models::BuildOptions{}, options));
  }
  void expect_right_tokens(const Model& model) const {
    EXPECT_EQ(model.generate({kPrompt}, options_).at(0).tokens, expected_);
  }

  /// Fails each call of `function` in turn, during a load and a request.
  void sweep(const std::string& function, VkResult result, ErrorKind kind, const std::string& words) {
    for (int successes = 0; !HasFailure(); ++successes) {
      SCOPED_TRACE(function + " fails after " + std::to_string(successes));
      driver_.fail(function, successes, result);
      std::optional<Model> model;
      try {
        expect_right_tokens(model.emplace(load()));
        if (driver_.heal()) continue;  // the engine did without, as when its cache cannot grow
        EXPECT_GT(successes, 0);
        return;
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), kind) << error.what();
        EXPECT_THAT(error.what(), HasSubstr(words));
      }
      const bool is_lost = model && result == VK_ERROR_DEVICE_LOST;
      if (is_lost) {
        EXPECT_FALSE(model->metrics().healthy);
        EXPECT_THAT(model->metrics().failure, HasSubstr(words));
      }
      ASSERT_TRUE(driver_.heal());
      if (model) {
        expect_right_tokens(*model);
        EXPECT_TRUE(model->metrics().healthy);
        EXPECT_GE(model->metrics().reloads, is_lost);
      }
      model.reset();
      ASSERT_EQ(driver_.take().objects, 0) << "Vulkan objects have leaked";
    }
  }

 private:
  inline static const Tokens kPrompt = {5};
  const Checkpoint checkpoint_ = tiny_llama();
  const GenerateOptions options_{.max_new_tokens = 6};
  const Tokens expected_ = generate_alone(checkpoint_, kPrompt, options_);
};

TEST_F(Faults, EveryAllocation) {
  for (const char* function :
       {"CreateDevice", "CreateBuffer", "AllocateMemory", "BindBufferMemory", "MapMemory", "CreateFence",
        "CreateCommandPool", "AllocateCommandBuffers", "BeginCommandBuffer", "EndCommandBuffer",
        "CreatePipelineLayout", "CreatePipelineCache", "CreateShaderModule"})
    sweep(function, VK_ERROR_OUT_OF_DEVICE_MEMORY, ErrorKind::kOutOfMemory, "memory");
}

TEST_F(Faults, EveryPipeline) {
  sweep("CreateComputePipelines", VK_ERROR_UNKNOWN, ErrorKind::kDevice, "while compiling a kernel");
}

TEST_F(Faults, EverySubmissionAndWait) {
  for (const char* function : {"QueueSubmit", "WaitForFences", "ResetFences"})
    sweep(function, VK_ERROR_OUT_OF_HOST_MEMORY, ErrorKind::kOutOfMemory, "out of memory while");
}

TEST_F(Faults, ALostDeviceAtEverySubmissionAndWait) {
  for (const char* function : {"QueueSubmit", "WaitForFences"})
    sweep(function, VK_ERROR_DEVICE_LOST, ErrorKind::kDevice, "the GPU was lost");
}

TEST_F(Faults, AnOverlappedWaitThatExpiresAnywhereChangesNoToken) {
  set("overlap=1,max_spins=10000");
  int dispatch = 0;
  for (bool stalled = true; stalled && !HasFailure(); ++dispatch) {
    SCOPED_TRACE(dispatch);
    const Model model = load();
    driver_.take();
    driver_.stall(dispatch);
    const std::string log = log_of([&] { expect_right_tokens(model), settled(*model.loaded()->engine); });
    stalled = driver_.heal();
    EXPECT_TRUE(!stalled || log.find("using barriers from here on") != std::string::npos) << log;
    EXPECT_EQ(driver_.take().most_in_flight, Runner::kStepsInFlight);
    EXPECT_EQ(model.metrics().reloads, 0);
  }
  EXPECT_GT(dispatch, 20);
}

TEST_F(Faults, ASlowGpuGetsShorterSubmissions) {
  const auto submissions = [&] {
    const Model model = load();
    driver_.take();
    expect_right_tokens(model);
    return driver_.take().submissions;
  };
  set("submission_us=100000000");
  EXPECT_THAT(submissions(), testing::Each(1));
  set("submission_us=20");
  driver_.delay = std::chrono::milliseconds(2);
  const std::vector<int> counts = submissions();
  EXPECT_EQ(counts.front(), 1);
  EXPECT_GT(counts.back(), 3);
}

}  // namespace
}  // namespace plancha::test
