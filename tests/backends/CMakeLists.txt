plancha_test(backends plancha_backends)
# The scalar reference is most of this suite's running time.
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_tests_properties(backends PROPERTIES ENVIRONMENT "GTEST_FILTER=-*/vulkan_*")

set(validation_message "Validation (Error|Warning)|VUID-")

# A software driver takes about a second to compile each kernel, so each tier runs only the tests that reach
# kernels of its own. The rest are slow tests.
set(portable_tests */vulkan_*_portable_float32 Attentions.Eight*/vulkan_*_portable_auto Decoders.*/vulkan_*_portable_auto)
set(int8_tests Linears.Every*/vulkan_*_int8_auto Linears.NotANumber*/vulkan_*_int8_auto Decoders.Quantised/vulkan_*_int8_auto)
set(matrix_tests Linears.Every*/vulkan_*_matrix_auto Linears.Outliers*/vulkan_*_matrix_auto Decoders.Quantised/vulkan_*_matrix_auto
                 Mixtures.LowRank*/vulkan_*_matrix_auto)
set(fragments_tests Linears.EveryRowCount/vulkan_*_fragments_auto Attentions.Stale*/vulkan_*_fragments_auto Attentions.Eight*/vulkan_*_fragments_auto Decoders.Quantised/vulkan_*_fragments_auto
                    Mixtures.Limits*/vulkan_*_fragments_auto)
# These compile the most kernels.
set(heavy_tests CompactFormats.* Attentions.HeadShapes* Attentions.Caps* Attentions.RowsOfABlock* Attentions.ALayerReads*
                Attentions.BetweenProducts* Attentions.Bidirectional* Decoders.* Hosted.Every* Hosted.ADecoder* Hosted.Experts*
                Routes.Softmax* Mixtures.Every* Mixtures.Awkward* Mixtures.Gate* Mixtures.LowRank* Mixtures.TheMost*
                Mixtures.Hidden* Mixtures.Chosen* Mixtures.Many*)
list(TRANSFORM heavy_tests APPEND /vulkan_*_portable_float32)
list(JOIN heavy_tests : heavy)
foreach(tier portable int8 matrix fragments)
  list(JOIN ${tier}_tests : own)
  add_test(NAME backends_${tier} COMMAND test_backends --gtest_brief=1 --gtest_filter=${own}-${heavy})
  add_test(NAME backends_${tier}_rest COMMAND test_backends --gtest_brief=1 --gtest_filter=*/vulkan_*_${tier}_*-${own})
  set_tests_properties(backends_${tier}_rest PROPERTIES LABELS slow)
  set_tests_properties(backends_${tier} backends_${tier}_rest PROPERTIES
                       FAIL_REGULAR_EXPRESSION "${validation_message}" SKIP_REGULAR_EXPRESSION "] 0 tests from"
                       ENVIRONMENT PLANCHA_VULKAN=emulate_fragments=1)
endforeach()

add_test(NAME backends_portable_heavy COMMAND test_backends --gtest_brief=1 --gtest_filter=${heavy})
add_test(NAME backends_matrix_attention COMMAND test_backends --gtest_brief=1
         --gtest_filter=Attentions.RowsOfABlock*/vulkan_*_matrix_auto)
add_test(NAME backends_matrix_scan COMMAND test_backends --gtest_brief=1
         --gtest_filter=Scans.Long*/vulkan_*_matrix_auto:Scans.Values*/vulkan_*_matrix_auto)
set_tests_properties(backends_portable_heavy PROPERTIES LABELS slow FAIL_REGULAR_EXPRESSION "${validation_message}"
                     SKIP_REGULAR_EXPRESSION "] 0 tests from")
set_tests_properties(backends_matrix_attention backends_matrix_scan PROPERTIES LABELS slow FAIL_REGULAR_EXPRESSION "${validation_message}"
                     SKIP_REGULAR_EXPRESSION "] 0 tests from" ENVIRONMENT PLANCHA_VULKAN=matrix_attention=1,matrix_scan=1)

add_subdirectory(gpu)
add_subdirectory(vulkan)
