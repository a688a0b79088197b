# The op tests of the CPU back end for 64-bit Arm, as a project of its own. tests/python/test_arm.py runs it.
cmake_minimum_required(VERSION 3.31...4.4)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)

# Debian 12's cross compiler is GCC 12, which is too old.
include(${root}/cmake/conda.cmake)
plancha_conda_install(${CMAKE_BINARY_DIR}/gcc gxx_linux-aarch64)
find_program(CMAKE_CXX_COMPILER NAMES aarch64-conda-linux-gnu-g++ aarch64-linux-gnu-g++
             HINTS ${CMAKE_BINARY_DIR}/gcc/bin REQUIRED)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
project(plancha_arm LANGUAGES CXX)

set(gtest /usr/src/googletest/googletest)
file(GLOB sources ../*.cpp ${root}/src/backends/cpu/*.cpp)
# Under qemu-user, the child of a fork cannot start threads.
list(FILTER sources EXCLUDE REGEX pool_test)
foreach(name base/cgroup base/log base/os base/parallel base/strings checkpoint/format checkpoint/quantise checkpoint/tensor
             plan/arena plan/cache plan/custom plan/early_select plan/ops)
  list(APPEND sources ${root}/src/${name}.cpp)
endforeach()

add_executable(test_arm devices.cpp ${sources} ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_compile_features(test_arm PRIVATE cxx_std_23)
target_compile_definitions(test_arm PRIVATE NDEBUG)
target_compile_options(test_arm PRIVATE -idirafter/usr/include)  # for Highway's headers
set_source_files_properties(${root}/src/backends/cpu/kernels.cpp ../reference.cpp PROPERTIES COMPILE_OPTIONS -O2)

# The program names the compiler's own C library, so that qemu need not be told where that is.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=ld-linux-aarch64.so.1 OUTPUT_VARIABLE loader
                OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH ${loader} loader)
cmake_path(GET loader PARENT_PATH c_library)
target_link_options(test_arm PRIVATE -static-libstdc++ -static-libgcc LINKER:--dynamic-linker=${loader},-rpath=${c_library})
target_include_directories(test_arm PRIVATE ${root}/include ${root}/src ${root}/tests ${gtest})
