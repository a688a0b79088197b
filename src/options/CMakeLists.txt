plancha_module(options plancha_base simdjson::simdjson)
