plancha_module(api plancha_engine plancha_chat)
target_compile_definitions(plancha_api PRIVATE PLANCHA_VERSION="${PROJECT_VERSION}")
add_subdirectory(c)
