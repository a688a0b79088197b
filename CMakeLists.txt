cmake_minimum_required(VERSION 3.25)
project(plancha VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Hugging Face and GGUF models on any GPU through Vulkan, or on the CPU")

option(PLANCHA_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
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
