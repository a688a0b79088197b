plancha_test(vulkan plancha_api)
target_sources(test_vulkan PRIVATE ../sketch.cpp ../../engine/fixtures.cpp)
set_source_files_properties(cards.cpp PROPERTIES COMPILE_DEFINITIONS
                            PROFILES="${CMAKE_CURRENT_SOURCE_DIR}/profiles.txt")
# These take far longer to optimise than to run.
set_source_files_properties(choice_test.cpp driver.cpp faults_test.cpp runner_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_tests_properties(vulkan PROPERTIES FAIL_REGULAR_EXPRESSION "${validation_message}")

add_library(losing_loader MODULE losing_loader/loader.cpp)
set_target_properties(losing_loader PROPERTIES PREFIX "" OUTPUT_NAME libvulkan SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/losing_loader)
target_include_directories(losing_loader SYSTEM PRIVATE
                           $<TARGET_PROPERTY:plancha_vulkan,INTERFACE_SYSTEM_INCLUDE_DIRECTORIES>)
