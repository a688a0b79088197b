# Built and tested with GCC 16 and CMake 4.4. Debian 13, whose packages alone must build Plancha, has CMake 3.31.
cmake_minimum_required(VERSION 3.31...4.4)
include(cmake/conda.cmake)
include(cmake/compiler.cmake)
project(plancha VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "Hugging Face and GGUF models on any GPU through Vulkan, or on the CPU")

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS oldest_gcc)
  message(FATAL_ERROR " Plancha needs GCC ${oldest_gcc} or later, and ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}: delete the build folder, and unset CXX or name a newer compiler")
endif()

option(PLANCHA_TESTS "Build the C++ tests" OFF)

# Python or torch may have loaded a C++ library older than the compiler's before libplancha opens.
set(needs_own_libstdcxx OFF)
if(SKBUILD OR PLANCHA_CONDA_GCC)
  set(needs_own_libstdcxx ON)
endif()
option(PLANCHA_STATIC_LIBSTDCXX "Link a private copy of the C++ library into each binary" ${needs_own_libstdcxx})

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

if(PLANCHA_STATIC_LIBSTDCXX)
  # Hidden, with the templates made from it, so that it neither replaces nor yields to the system's, which other
  # libraries use. Our libraries have their own lists of exports.
  set(exports ${PROJECT_SOURCE_DIR}/cmake/no_cpp_exports.map)
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,libstdc++.a
                   $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:LINKER:--version-script=${exports}>)
  # libgcc_s is left only the unwinder, which binaries must share to catch each other's exceptions. Debian 12's
  # lacks the newer arithmetic, such as bfloat16's.
  string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " -l:libstdc++.a -lgcc")
endif()

if(CMAKE_UNITY_BUILD)
  # A whole target at once, so that which private names clash does not depend on how files fall into batches.
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)  # it takes each source for a header
endif()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/modules.cmake)

foreach(folder base options checkpoint media text plan models backends engine api server cli)
  add_subdirectory(src/${folder})
endforeach()

include(cmake/install.cmake)

if(PLANCHA_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
