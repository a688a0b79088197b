find_package(OpenSSL REQUIRED COMPONENTS Crypto)
plancha_module(server plancha_api plancha_base)
target_link_libraries(plancha_server PRIVATE PkgConfig::httplib OpenSSL::Crypto simdjson::simdjson
                      nlohmann_json::nlohmann_json)

# The chat page's files, as raw strings for page.cpp.
file(GLOB page_files CONFIGURE_DEPENDS page/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
set(page_entries "")
foreach(path ${page_files})
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND page_entries "{\"${name}\", R\"page(${text})page\"},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@page_entries@" @ONLY)
target_include_directories(plancha_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
