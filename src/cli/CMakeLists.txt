file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(plancha ${sources})
target_link_libraries(plancha PRIVATE plancha_api plancha_server CLI11::CLI11 nlohmann_json::nlohmann_json
                                      PkgConfig::edit)
# Parsing arguments takes no time, but optimising CLI11 takes a minute.
set_source_files_properties(main.cpp flags.cpp PROPERTIES COMPILE_OPTIONS -O0)
