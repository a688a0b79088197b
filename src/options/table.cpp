#include "options/table.h"

#include <algorithm>

#include "base/error.h"

namespace plancha {

using enum Option::Trait;

// After a change here, scripts/write_options.py writes the Python types and the manual's page again.
// clang-format off
OptionTable table_of(LoadOptions& it) {
  return {
    {"device", &it.device, "auto, cpu, vulkan[:N], cuda[:N], or a list with commas to split the layers over"},
    {"dtype", &it.dtype, "float32 narrows nothing; stored does so if most weights are float32", {}, {}, {}, {},
     {"auto", "float32", "stored"}},
    {"quantize", &it.quantize, "Quantise float weights while loading: q8_0, q4_0 or q4_k_m"},
    {"lora", &it.lora, "A LoRA adapter, as [NAME=]ADAPTER: a PEFT folder or id, or a GGUF file", {0, 1024}},
    {"gpu_layers", &it.gpu_layers, "Layers whose weights are on the GPU; by default, or if negative, all that fit"},
    {"cpu_experts", &it.cpu_experts, "Layers whose experts stay in host memory; by default as few as fit", {0}},
    {"threads", &it.threads, "Of the CPU back end; by default every usable core", {0}},
    {"tier", &it.tier, "A lower kernel tier, as 'plancha devices' lists them"},
    {"context", &it.context, "Most tokens in a sequence; by default the model's limit", {0}},
    {"cache_bytes", &it.cache_bytes, "Most memory for keys and values", {0}, kBytes, "--cache-size"},
    {"cache_type", &it.cache_type, "q8 keeps keys and values in 8 bits", {}, {}, {}, {}, {"auto", "q8"}},
    {"max_sequences", &it.max_sequences, "Sequences generated at once; by default 256", {1}, kGenerating},
    {"max_queue", &it.max_queue, "Requests that may wait; by default any number, or 256 in the server", {0},
     kGenerating},
    {"mmproj", &it.mmproj, "The file of a GGUF model's vision tower, or none; by default the one beside it", {}, kGenerating},
    {"draft", &it.draft, "A small model with the same vocabulary, to speculate with", {}, kGenerating},
    {"prompt_lookup", &it.prompt_lookup, "Speculate from repeats in the text; on by default", {}, kGenerating,
     "--prompt-lookup,!--no-prompt-lookup"},
    {"mtp", &it.mtp, "Speculate with the model's own prediction layer, if it has one; on by default", {}, kGenerating,
     "--mtp,!--no-mtp"},
    {"whole_pages", &it.whole_pages, "Reuse prefixes by whole pages only, as the server does", {}, kNoFlag},
    {"trust_system_messages", &it.trust_system_messages, "Read special tokens in system and developer messages", {},
     kGenerating},
    {"activation", &it.activation, "A registered kernel, in place of the config's activation", {}, kNoFlag},
    {"logits_processor", &it.logits_processor, "A registered kernel that changes the logits", {}, kNoFlag},
    {"config_overrides", &it.config_overrides, "Keys that replace those of config.json", {}, kJson},
    {"subfolder", &it.subfolder, "Of the folder or repository, that holds the model"},
    {"cache_dir", &it.cache_dir, "The Hub's cache, in place of HF_HUB_CACHE", {}, kNoFlag},
    {"token", &it.token, "For the Hub, in place of HF_TOKEN; an empty one sends none", {}, kNoFlag},
    {"local_files_only", &it.local_files_only, "Ask the Hub nothing, as with HF_HUB_OFFLINE", {}, kNoFlag},
  };
}

OptionTable table_of(GenerateOptions& it) {
  return {
    {"max_new_tokens", &it.max_new_tokens, "Most tokens to generate", {1}, kTransformers, "-n,--max-new-tokens",
     {"max_tokens", "max_completion_tokens"}},
    {"min_new_tokens", &it.min_new_tokens, "Do not end before this many", {0}, kTransformers, {}, {"min_tokens"}},
    {"do_sample", &it.do_sample, "Sample; giving one of the next four implies it", {}, kTransformers,
     "--do-sample,!--no-sample"},
    {"temperature", &it.temperature, "0 is greedy", {0}, kTransformers, "-t,--temperature"},
    {"top_k", &it.top_k, "Keep this many of the likeliest tokens; 0 or -1 keeps all", {-1}, kTransformers},
    {"top_p", &it.top_p, "Keep the likeliest tokens up to this probability", {0, 1}, kTransformers},
    {"min_p", &it.min_p, "Drop tokens below this share of the likeliest", {0, 1}, kTransformers},
    {"repetition_penalty", &it.repetition_penalty, "Divides the scores of tokens seen; 1 is none", {1e-6, 1e6},
     kTransformers, {}, {"repeat_penalty"}},
    {"repetition_window", &it.repetition_window, "How many of the last tokens count as seen; -1 for all", {-1}, {}, {},
     {"repeat_last_n"}},
    {"presence_penalty", &it.presence_penalty, "Taken once from the score of a generated token", {-1e6, 1e6}},
    {"frequency_penalty", &it.frequency_penalty, "Taken from it for each time it was generated", {-1e6, 1e6}},
    {"logit_bias", &it.logit_bias, "What to add to tokens' scores, by id"},
    {"no_repeat_ngram_size", &it.no_repeat_ngram_size, "Ban repeats of this length", {0, 1024}, kTransformers},
    {"bad_words_ids", &it.bad_words_ids, "Runs of tokens that are never generated", {0, 65536}, kTransformers},
    {"num_beams", &it.num_beams, "Beam search", {1, 1024}, kTransformers | kNoField},
    {"length_penalty", &it.length_penalty, "Of beam search", {-100, 100}, kTransformers},
    {"early_stopping", &it.early_stopping, "Of beam search: true, false or \"never\"", {}, kTransformers},
    {"eos_token_ids", &it.eos_token_ids, "The end tokens, in place of the model's; [] goes on past them",
     {0, 1024}},
    {"stop_token_ids", &it.stop_token_ids, "More end tokens", {0, 1024}},
    {"pad_token_id", &it.pad_token_id, "What hooks see after a sequence's end", {},
     kTransformers | kNoFlag | kNoField},
    {"seed", &it.seed, "Makes sampling repeatable"},
    {"n", &it.n, "Completions of each prompt", {1, 1024}, kNoFlag | kNoField},
    {"logprobs", &it.logprobs, "Give each token's log-probability, and this many alternatives", {0},
     kNoFlag | kNoField},
    {"stop", &it.stop, "End before any of these texts"},
    {"json_schema", &it.json_schema, "A JSON schema that a finished reply fits", {}, kJson, {}, {"guided_json"}},
    {"regex", &it.regex, "Or a regular expression that all of it matches", {}, {}, {}, {"guided_regex"}},
    {"choices", &it.choices, "Or the texts of which it is one", {1, 65536}, {}, "--choice", {"guided_choice"}},
    {"lora", &it.lora, "The name of a loaded adapter, or empty for none; by default the first", {},
     kNoFlag | kNoField},
    {"cache_salt", &it.cache_salt, "Calls with different salts share no prefixes", {0, 1024}, kNoFlag | kNoField},
  };
}
// clang-format on

namespace {

// What a range applies to.
template <class T>
std::optional<double> measure(const T& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? measure(*value) : std::nullopt;
  } else if constexpr (requires { value.size(); }) {
    return value.size();
  } else {
    return double(value);
  }
}

template <class T>
constexpr bool has_length = requires(T value) { value.size(); } || requires(T value) { value->size(); };

}  // namespace

std::string Option::flags() const {
  if (is(kNoFlag) || !flag.empty()) return std::string(flag);
  std::string dashed = "--" + std::string(name);
  std::ranges::replace(dashed, '_', '-');
  return dashed;
}

std::string Option::limits() const {
  if (!choices.empty()) return join(choices, " or ");
  if (std::isinf(range.most)) return std::isinf(range.least) ? "" : formatted("at least {}", range.least);
  const bool long_one = std::visit([]<class T>(T*) { return has_length<T>; }, value);
  return formatted("from {} to {}{}", range.least, range.most, long_one ? " long" : "");
}

std::string Option::complaint() const {
  if (!choices.empty()) {
    const std::string& text = *std::get<std::string*>(value);
    return std::ranges::count(choices, text) > 0 ? "" : formatted("must be {}, not '{}'", limits(), text);
  }
  const std::optional<double> size = std::visit([](const auto* given) { return measure(*given); }, value);
  if (!size || (std::isfinite(*size) && float(*size) >= float(range.least) && *size <= range.most)) return "";
  return formatted("must be {}, not {}", limits(), float(*size));
}

void check_limits(const OptionTable& table) {
  for (const Option& option : table)
    if (const std::string complaint = option.complaint(); !complaint.empty())
      fail(ErrorKind::kInvalidArgument, "{} {}", option.name, complaint);
}

}  // namespace plancha
