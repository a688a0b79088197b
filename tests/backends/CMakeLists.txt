plancha_test(backends plancha_backends)
# The scalar reference is most of this suite's running time.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O2)
