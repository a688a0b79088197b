# plancha_cuda finds and loads the back end, which is plancha_cuda_module.
add_library(plancha_cuda STATIC loader.cpp)
target_link_libraries(plancha_cuda PUBLIC plancha_plan)
target_compile_definitions(plancha_cuda PRIVATE PLANCHA_CUDA_VERSION="${CUDAToolkit_VERSION_MAJOR}"
                           PLANCHA_CUDA_MODULE="$<$<BOOL:${PLANCHA_CUDA}>:libplancha-cuda-${PROJECT_VERSION}.so>")
if(NOT PLANCHA_CUDA)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp kernels/*.cu)
list(FILTER sources EXCLUDE REGEX loader.cpp)
add_library(plancha_cuda_module MODULE ${sources})
target_link_libraries(plancha_cuda_module PRIVATE plancha_gpu CUDA::cudart_static CUDA::cublasLt)
target_compile_options(plancha_cuda_module PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_options(plancha_cuda_module PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                                                LINKER:--no-undefined)
add_dependencies(plancha_cuda plancha_cuda_module)
set_target_properties(plancha_cuda_module PROPERTIES OUTPUT_NAME plancha-cuda-${PROJECT_VERSION}
                      INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR} UNITY_BUILD OFF)
