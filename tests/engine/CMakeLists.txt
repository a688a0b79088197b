plancha_test(engine plancha_api)
target_sources(test_engine PRIVATE ../backends/reference.cpp)

# The C++ examples of this page become files for extending_test.cpp to include.
set(page ${PROJECT_SOURCE_DIR}/docs/extending.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
foreach(example kernel decoder family back_end)
  string(REGEX MATCH "```cpp\n([^`]*)```(.*)" found "${text}")
  set(text "${CMAKE_MATCH_2}")
  file(CONFIGURE OUTPUT ${example}.inc CONTENT "${CMAKE_MATCH_1}" @ONLY)
endforeach()
target_include_directories(test_engine PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
