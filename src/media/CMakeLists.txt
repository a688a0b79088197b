plancha_module(media plancha_checkpoint)
target_link_libraries(plancha_media PRIVATE PkgConfig::pictures PkgConfig::sounds)
