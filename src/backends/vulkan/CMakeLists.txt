include(${PROJECT_SOURCE_DIR}/cmake/vulkan.cmake)

foreach(kernel begin copy embed select prepare matvec matmul_tiled rope_store attention sample map stream)
  plancha_kernel(${kernel} ${kernel})
endforeach()
plancha_kernel(matvec_int8 matvec -DINT8_DOT)
plancha_kernel(prepare_int8 prepare -DINT8_DOT)
plancha_kernel(matmul_int8 matmul_tiled -DINT8_DOT)
plancha_kernel(matmul_emulated matmul_fragments -DFRAGMENTS -DEMULATED)
plancha_kernel(attention_emulated attention -DFRAGMENTS -DEMULATED)
if(PLANCHA_MATRIX_KERNELS)
  plancha_kernel(matmul_matrix matmul_tiled -DMATRIX)
  plancha_kernel(matmul_fragments matmul_fragments -DFRAGMENTS)
  plancha_kernel(attention_fragments attention -DFRAGMENTS)
endif()
configure_file(embedded.cpp.in embedded.cpp @ONLY)

# A link to Vulkan's own folders keeps the other headers of their prefix out of the build.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include)
foreach(folder vulkan vk_video)
  file(CREATE_LINK ${PLANCHA_VULKAN_HEADERS}/${folder} ${CMAKE_CURRENT_BINARY_DIR}/include/${folder} SYMBOLIC)
endforeach()

plancha_module(vulkan plancha_gpu)
target_sources(plancha_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp ${kernel_files})
target_include_directories(plancha_vulkan SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/include)
target_compile_definitions(plancha_vulkan PUBLIC VK_NO_PROTOTYPES
                           PLANCHA_MATRIX_KERNELS=$<BOOL:${PLANCHA_MATRIX_KERNELS}>)
