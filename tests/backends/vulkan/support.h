#pragma once

#include <filesystem>
#include <random>

#include "backends/vulkan/cards.h"
#include "engine/fixtures.h"

namespace plancha::test {

/// A test that the user's variables and cache files do not reach.
class IsolatedTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::string folder_ = testing::TempDir() + "plancha-" + std::to_string(std::random_device()());

 private:
  Variable cache_{"XDG_CACHE_HOME", folder_}, index_{"VK_GPU_INDEX", ""}, software_{"ALLOW_CPU_VULKAN", ""},
      settings_{"PLANCHA_VULKAN", "self_check=0"};
};

/// What `act` writes to standard error.
std::string log_of(const auto& act) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(act());
  return testing::internal::GetCapturedStderr();
}

}  // namespace plancha::test
