cmake_minimum_required(VERSION 3.31...4.4)
project(plancha_examples LANGUAGES C CXX)

# The oldest standards that Plancha's headers serve. A program may use any later one.
set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 20)

find_package(plancha REQUIRED)

add_executable(generate_c generate.c)
add_executable(generate_cpp generate.cpp)
target_link_libraries(generate_c plancha::plancha)
target_link_libraries(generate_cpp plancha::plancha)
