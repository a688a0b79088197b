add_subdirectory(jinja)
plancha_module(chat plancha_jinja plancha_text)
