plancha_module(checkpoint plancha_base nlohmann_json::nlohmann_json CURL::libcurl OpenSSL::Crypto)
set_source_files_properties(grilly.cpp PROPERTIES COMPILE_DEFINITIONS PLANCHA_VERSION="${PROJECT_VERSION}")
# Every weight passes through these loops, so they must vectorise, and give the same bits on any processor.
set_source_files_properties(bit_fields.cpp format.cpp quantise.cpp scaled.cpp PROPERTIES
                            COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math;-fno-math-errno;-ffp-contract=off")
