# The CUDA back end takes a minute to compile for each architecture. So by default it is built where there are
# both nvcc and a card, for the cards present; turned on elsewhere, it is built for all common cards.
include(GNUInstallDirs)
find_program(PLANCHA_NVCC nvcc HINTS ENV CUDA_PATH ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(cards "")
if(PLANCHA_NVCC)
  execute_process(COMMAND ${PLANCHA_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" listed "${listed}")
  string(REPLACE "." "" listed "${listed}")
  set(common "")
  foreach(architecture 75 80 86 87 89 90 100 103 110 120 121)
    # Compilers from 11.8 on know Hopper, but C++20 came with 12.0, which dropped Kepler.
    if(known MATCHES "sm_${architecture}\n" AND NOT known MATCHES "sm_35")
      if(architecture IN_LIST listed)
        list(APPEND cards ${architecture}-real)
      endif()
      # Code for x.0 runs on every x.y.
      if(architecture MATCHES "^75$|0$")
        list(APPEND common ${architecture}-real)
      endif()
    endif()
  endforeach()
endif()

function(plancha_nvcc_accepts result compiler)
  execute_process(COMMAND ${PLANCHA_NVCC} -ccbin ${compiler} -E -x cu /dev/null RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# nvcc lags behind GCC: 13.0 stops at C++20 and at GCC 15. Only the kernels' launchers go through its host compiler.
set(has_host_compiler ON)
if(common AND (PLANCHA_CUDA OR (cards AND NOT DEFINED PLANCHA_CUDA)) AND NOT DEFINED ENV{CUDAHOSTCXX})
  find_program(CMAKE_CUDA_HOST_COMPILER NAMES ${CMAKE_CXX_COMPILER} g++-15 g++-14 g++-13 g++-12 g++
               VALIDATOR plancha_nvcc_accepts)
  if(NOT CMAKE_CUDA_HOST_COMPILER)
    set(has_host_compiler OFF)
  endif()
endif()

set(is_usable OFF)
if(cards AND has_host_compiler)
  set(is_usable ON)
endif()
option(PLANCHA_CUDA "Build the CUDA back end" ${is_usable})
if(NOT has_host_compiler)
  set(remedy "nvcc accepts no GCC on PATH. Install an older g++, or name one in CUDAHOSTCXX")
  if(PLANCHA_CUDA)
    message(FATAL_ERROR " ${remedy}")
  endif()
  message(NOTICE "Building without CUDA, so NVIDIA's GPUs will run through Vulkan: ${remedy}, and set PLANCHA_CUDA=ON")
endif()
if(NOT PLANCHA_CUDA)
  return()
elseif(NOT common)
  message(FATAL_ERROR "PLANCHA_CUDA needs nvcc from CUDA 12 or later, on PATH or under CUDA_PATH")
elseif(NOT cards)
  set(cards ${common} 90-virtual)
endif()
list(TRANSFORM cards REPLACE "^90-real$" 90a-real)  # with the instructions that only Hopper has
set(CMAKE_CUDA_ARCHITECTURES ${cards} CACHE STRING "The cards to compile CUDA kernels for")
set(CMAKE_CUDA_COMPILER ${PLANCHA_NVCC} CACHE FILEPATH "")
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
# Or the module would be linked with the host compiler's older C++ library.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX /gcc/)
find_package(CUDAToolkit REQUIRED)
# The module needs only this library at run time, and the others may lie elsewhere.
cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH CUDAToolkit_LIBRARY_DIR)

# Programs and libplancha look for the module in the folder of libraries.
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib")
list(PREPEND CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/../lib" "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
if(NOT libraries)  # or CMake pads the path with empty entries, which stand for the working folder
  set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
endif()
