plancha_module(gpu plancha_plan)
set_source_files_properties(layout.cpp PROPERTIES COMPILE_OPTIONS -O3)
add_subdirectory(glsl)
