#include "options/speech.h"

namespace plancha {

// clang-format off
OptionTable table_of(TranscribeOptions& it) {
  return {
    {"language", &it.language, "That is spoken, such as es or spanish; by default detected"},
    {"translate", &it.translate, "Into English", {}, Option::kNoField},
    {"prompt", &it.prompt, "Text that the speech seems to follow, such as names to spell so", {0, 65536}},
    {"word_timestamps", &it.word_timestamps, "Also give each word's time", {}, Option::kNoField},
    {"temperature", &it.temperature, "Of a window's first attempt; 0 is greedy", {0, 2}},
    {"fallback", &it.fallback, "Retry a window that loops or is unlikely; on by default", {}, {},
     "--fallback,!--no-fallback"},
    {"compression_ratio_threshold", &it.compression_ratio_threshold,
     "A window loops if its text compresses better; by default 2.4", {0}},
    {"logprob_threshold", &it.logprob_threshold,
     "It is unlikely below this mean log-probability; by default -1", {-1e6, 0}},
    {"no_speech_threshold", &it.no_speech_threshold,
     "An unlikely one is silent above this probability of that; by default 0.6", {0, 1}},
    {"seed", &it.seed, "Of the sampling at higher temperatures; by default 0"},
  };
}
// clang-format on

}  // namespace plancha
