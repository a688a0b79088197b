# run.py configures a build of its own for these, with clang and the sanitizers.
if(NOT PLANCHA_FUZZ)
  return()
endif()

add_library(fuzz_support OBJECT drawing.cpp support.cpp)
target_link_libraries(fuzz_support PUBLIC plancha_text plancha_chat plancha_models)
target_compile_options(fuzz_support PRIVATE -fno-sanitize=all)

foreach(parser gguf safetensors scheme tokenizer sentencepiece template schema hub_name image)
  add_executable(fuzz_${parser} ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE fuzz_support)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()
