# A link to Vulkan's own folders keeps the other headers of their prefix out of the build.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include)
foreach(folder vulkan vk_video)
  file(CREATE_LINK ${PLANCHA_VULKAN_HEADERS}/${folder} ${CMAKE_CURRENT_BINARY_DIR}/include/${folder} SYMBOLIC)
endforeach()

plancha_module(vulkan plancha_glsl)
target_include_directories(plancha_vulkan SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/include)
target_compile_definitions(plancha_vulkan PUBLIC VK_NO_PROTOTYPES
                           PLANCHA_MATRIX_KERNELS=$<BOOL:${PLANCHA_MATRIX_KERNELS}>)
