plancha_module(checkpoint plancha_base nlohmann_json::nlohmann_json CURL::libcurl)
