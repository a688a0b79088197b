// Stands before the Vulkan loader at $REAL_LOADER, for tests of whole programs: the device is lost for as
// long as the file $LOST_WHILE exists.
#include <dlfcn.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <cstring>

namespace {

PFN_vkQueueSubmit real_submit = nullptr;

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* submits, VkFence fence) {
  const char* flag = std::getenv("LOST_WHILE");
  return flag && access(flag, F_OK) == 0 ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, submits, fence);
}

}  // namespace

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  static const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      dlsym(dlopen(std::getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr"));
  if (std::strcmp(name, "vkQueueSubmit") != 0) return find(instance, name);
  real_submit = reinterpret_cast<PFN_vkQueueSubmit>(find(instance, name));
  return reinterpret_cast<PFN_vkVoidFunction>(submit);
}
