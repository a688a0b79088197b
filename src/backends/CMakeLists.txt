include(${PROJECT_SOURCE_DIR}/cmake/vulkan.cmake)

add_subdirectory(cpu)
add_subdirectory(gpu)
add_subdirectory(cuda)
add_subdirectory(vulkan)
plancha_module(backends plancha_cpu plancha_cuda plancha_vulkan)
