find_package(OpenSSL REQUIRED COMPONENTS Crypto)
plancha_module(server plancha_api plancha_base)
target_link_libraries(plancha_server PRIVATE PkgConfig::httplib OpenSSL::Crypto simdjson::simdjson
                      nlohmann_json::nlohmann_json)
