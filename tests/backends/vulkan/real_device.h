#pragma once

#include "backends/devices.h"
#include "backends/vulkan/driver.h"
#include "backends/vulkan/support.h"
#include "base/os.h"

namespace plancha::test {

/// The one that PLANCHA_TEST_DEVICE names, or the first; empty if Vulkan has none.
inline std::string real_device() {
  const std::string named = environment("PLANCHA_TEST_DEVICE").value_or("vulkan");
  for (const DeviceDescription& it : list_devices())
    if (it.id.starts_with("vulkan") && (it.id == named || named.ends_with("vulkan"))) return it.id;
  return "";
}

/// The driver starts before the test is isolated, so that it keeps its own cache.
struct StartedDriver {
  const std::string id_ = real_device();
};

class RealDeviceTest : protected StartedDriver, public IsolatedTest {
 protected:
  void SetUp() override {
    if (id_.empty()) GTEST_SKIP() << "no Vulkan device";
    set("");
  }
  void TearDown() override {
    EXPECT_EQ(driver_.take().objects, 0) << "Vulkan objects have leaked";
    IsolatedTest::TearDown();
  }
  void set(const std::string& settings) {
    settings_.emplace("PLANCHA_VULKAN", "self_check=0,compile_ahead=0,overlap=0," + settings);
  }

  Driver driver_;

 private:
  std::optional<Variable> settings_;
};

}  // namespace plancha::test
