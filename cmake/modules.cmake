# plancha_module(NAME LIBRARY...): the current folder's sources as the static library plancha_NAME.
function(plancha_module name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(plancha_${name} STATIC ${sources})
  target_include_directories(plancha_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(plancha_${name} PUBLIC ${ARGN})
endfunction()

# plancha_test(NAME LIBRARY...): the current folder's sources as the GoogleTest program test_NAME.
function(plancha_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(test_${name} ${sources})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(test_${name} PRIVATE -O1)
  target_link_libraries(test_${name} PRIVATE GTest::gmock_main ${ARGN})
  add_test(NAME ${name} COMMAND test_${name} --gtest_brief=1)
endfunction()
