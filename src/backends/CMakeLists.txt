add_subdirectory(cpu)
plancha_module(backends plancha_cpu)
