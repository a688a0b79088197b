add_subdirectory(cpu)
add_subdirectory(gpu)
add_subdirectory(vulkan)
plancha_module(backends plancha_cpu plancha_vulkan)
