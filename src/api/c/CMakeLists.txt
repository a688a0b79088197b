# libplancha.so: the C API, and the C++ one under it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(plancha_shared SHARED ${sources})
add_library(plancha::plancha ALIAS plancha_shared)
target_link_libraries(plancha_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,plancha_api>)
target_link_options(plancha_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
target_include_directories(plancha_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(plancha_shared PUBLIC cxx_std_20)
target_compile_definitions(plancha_shared PRIVATE PLANCHA_VERSION="${PROJECT_VERSION}")
target_compile_options(plancha_shared PRIVATE -O1)
set_target_properties(plancha_shared PROPERTIES OUTPUT_NAME plancha EXPORT_NAME plancha
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
