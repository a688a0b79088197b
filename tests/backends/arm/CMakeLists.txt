# The op tests of the CPU back end for 64-bit Arm, as a project of its own. tests/python/test_arm.py runs it.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(plancha_arm LANGUAGES CXX)

set(root ${PROJECT_SOURCE_DIR}/../../..)
set(gtest /usr/src/googletest/googletest)
file(GLOB sources ../*.cpp ${root}/src/backends/cpu/*.cpp)
# Under qemu-user, the child of a fork cannot start threads.
list(FILTER sources EXCLUDE REGEX pool_test)
foreach(name base/log base/os base/parallel checkpoint/format checkpoint/tensor plan/arena plan/custom plan/early_select plan/ops)
  list(APPEND sources ${root}/src/${name}.cpp)
endforeach()

add_executable(test_arm devices.cpp ${sources} ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_compile_features(test_arm PRIVATE cxx_std_20)
target_compile_definitions(test_arm PRIVATE NDEBUG FMT_HEADER_ONLY)
target_include_directories(test_arm PRIVATE ${root}/include ${root}/src ${root}/tests ${gtest})
set_source_files_properties(${root}/src/backends/cpu/kernels.cpp ../reference.cpp PROPERTIES COMPILE_OPTIONS -O2)
