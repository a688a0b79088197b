#include "backends/vulkan/api.h"

#include <algorithm>

#include "base/error.h"
#include "base/os.h"

namespace plancha::vulkan {
namespace {

Api load() {
  Api api;
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      library_function("libvulkan.so.1", "vkGetInstanceProcAddr"));
  if (!find) return {.problem = "the Vulkan loader is not installed"};
  const auto list = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const auto offered = enumerate<VkExtensionProperties>([&](auto... into) { list(nullptr, into...); });

  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "Plancha",
                                      .apiVersion = VK_API_VERSION_1_2};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                            .pApplicationInfo = &application};
  const char* portability =
      VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;  // without it, MoltenVK stays hidden
  if (std::any_of(offered.begin(), offered.end(),
                  [&](auto& it) { return std::string_view(it.extensionName) == portability; })) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  if (reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"))(&info, nullptr,
                                                                                &api.instance) != VK_SUCCESS)
    return {.problem = "no Vulkan driver is installed"};

  api.GetInstanceProcAddr = find;
#define PLANCHA_FIND(name) api.name = reinterpret_cast<PFN_vk##name>(find(api.instance, "vk" #name));
  PLANCHA_VULKAN_FUNCTIONS(PLANCHA_FIND)
#undef PLANCHA_FIND
  return api.GetBufferDeviceAddress ? api : Api{.problem = "the Vulkan loader is older than 1.2"};
}

}  // namespace

Api& vk() {
  static Api* api = new Api(load());  // never destroyed: a model in a static variable may close late
  return *api;
}

void check(VkResult result, const char* action) {
  if (result >= VK_SUCCESS) return;
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_TOO_MANY_OBJECTS)
    fail(ErrorKind::kOutOfMemory, "out of GPU memory while {}", action);
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) fail(ErrorKind::kOutOfMemory, "out of memory while {}", action);
  if (result == VK_ERROR_INVALID_EXTERNAL_HANDLE)
    fail(ErrorKind::kUnsupported, "the driver refused {}", action);
  if (result == VK_ERROR_DEVICE_LOST) fail(ErrorKind::kDevice, "the GPU was lost while {}", action);
  fail(ErrorKind::kDevice, "Vulkan error {} while {}", int(result), action);
}

}  // namespace plancha::vulkan
