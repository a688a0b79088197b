plancha_module(jinja plancha_base simdjson::simdjson PkgConfig::utf8proc)
