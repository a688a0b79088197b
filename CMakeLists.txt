# Built and tested with GCC 16 and CMake 4.4. Debian 13, whose packages alone must build Plancha, has CMake 3.31.
cmake_minimum_required(VERSION 3.31...4.4)
project(plancha VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Hugging Face and GGUF models on any GPU through Vulkan, or on the CPU")

# CUDA hosts have GCC 13, the first with std::format.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  message(FATAL_ERROR "Plancha needs GCC 13 or later, not ${CMAKE_CXX_COMPILER_VERSION}: set CXX, or use ./run")
endif()

option(PLANCHA_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>")

include(cmake/conda.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/modules.cmake)

foreach(folder base checkpoint text plan models backends engine api server cli)
  add_subdirectory(src/${folder})
endforeach()

include(cmake/install.cmake)

if(PLANCHA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
