cmake_minimum_required(VERSION 3.25)
project(plancha_examples LANGUAGES C CXX)

find_package(plancha REQUIRED)

add_executable(generate_c generate.c)
add_executable(generate_cpp generate.cpp)
target_link_libraries(generate_c plancha::plancha)
target_link_libraries(generate_cpp plancha::plancha)
