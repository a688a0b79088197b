#include "server/unsupported.h"

#include <algorithm>
#include <ranges>

#include "base/strings.h"

namespace plancha::server {
namespace {

/// Lists of words: the fields' names, and the JSON values at which they do nothing.
struct Unsupported {
  std::string_view names, idle, advice;
};

// clang-format off
constexpr Unsupported kInGeneration[] = {
  {"grammar guided_grammar ebnf structural_tag guided_whitespace_pattern", R"("")",
   "; a JSON schema, a regex or choices can constrain the reply"},
  {"prompt_logprobs truncation_side watermarking_config repetition_detection logprob_token_ids "
   "forced_bos_token_id forced_eos_token_id prompt_embeds lora_path custom_logit_processor stop_regex "
   "samplers top_h max_time exponential_decay_length_penalty", ""},
  {"bad_words suppress_tokens begin_suppress_tokens sequence_bias allowed_token_ids "
   "logits_processors lora stop_strings stop_sequences", "[]"},
  {"use_beam_search include_stop_str_in_output no_stop_trim return_tokens_as_token_ids return_token_ids "
   "return_prompt_text post_sampling_probs watermarking token_healing renormalize_logits", "false"},
  {"skip_special_tokens spaces_between_special_tokens", "true"},
  {"num_beams num_return_sequences n_cmpl typical_p tfs_z guidance_scale encoder_repetition_penalty", "1"},
  {"mirostat dynatemp_range xtc_probability dry_multiplier top_a epsilon_cutoff eta_cutoff penalty_alpha n_probs "
   "n_indent t_max_predict_ms", "0"},
  {"n_predict num_predict", "-1"},
  {"truncate_prompt_tokens", ""},
  {"top_n_sigma", "0 -1"},
};
constexpr Unsupported kInChat[] = {
  {"functions function_call", R"("none")", "; give them as 'tools'"},
  {"thinking reasoning think", "", "; use 'reasoning_effort' or 'chat_template_kwargs'"},
  {"system", "", "; give it as the first of 'messages'"},
  {"audio web_search_options moderation chat_template", ""},
  {"thinking_token_budget reasoning_budget", "-1"},
  {"echo add_special_tokens", "false"},
  {"include_reasoning separate_reasoning", "true"},
  {"modalities", R"(["text"])"},
  {"verbosity", R"("medium")"},
};
constexpr Unsupported kInCompletion[] = {
  {"add_special_tokens", "true"},
  {"top_logprobs tools continue_final_message", "false []"},
};
constexpr Unsupported kInResponses[] = {
  {"conversation", "", "; use 'previous_response_id'"},
  {"messages system", "", "; use 'input' and 'instructions'"},
  {"reasoning_effort", "", "; use 'reasoning.effort'"},
  {"prompt moderation personality", ""},
  {"context_management", "[]"},
  {"background", "false"},
};
constexpr Unsupported kInMessages[] = {
  {"container compaction thread resumption", ""},
  {"reasoning_effort", "", "; use 'output_config.effort'"},
  {"mcp_servers", "[]"},
  {"logprobs", "false"},
};
constexpr Unsupported kInOllama[] = {
  {"template", R"("")", "; give the whole prompt, with 'raw'"},
  {"width height steps", "0"},
  {"_debug_render_only", "false"},
};
constexpr Unsupported kInEncoding[] = {
  {"input_type task instruction instruct", "", "; for embeddings, 'prompt_name' picks one of the model's prompts"},
  {"output_dimension", "", "; use 'dimensions'"},
  {"top_k", "", "; use 'top_n'"},
  {"messages max_tokens_per_doc max_tokens_per_query max_chunks_per_doc rank_fields activation use_activation "
   "raw_scores relevant_spans chat_template", ""},
  {"truncate_prompt_tokens", "-1"},
  {"truncation_side truncation_direction", R"("right" "Right")"},
  {"add_special_tokens truncation", "true"},
  {"late_chunking return_multivector", "false"},
  {"embd_normalize", "2"},
  {"embed_dtype output_dtype embedding_type embedding_types", R"("float32" "float" ["float"])"},
  {"endianness", R"("native" "little")"},
};
// clang-format on

auto words(std::string_view list) {
  return std::views::split(list, ' ') |
         std::views::transform([](auto word) { return std::string_view(word); });
}

constexpr std::span<const Unsupported> kTables[] = {kInGeneration, kInChat,   kInCompletion, kInResponses,
                                                    kInMessages,   kInOllama, kInEncoding};

}  // namespace

bool has_word(std::string_view list, std::string_view word) {
  return std::ranges::contains(words(list), word);
}

void refuse_unsupported(const Field& fields, Fields kind, std::string_view own) {
  for (const auto& [names, idle, advice] : kTables[int(kind)]) {
    for (const std::string_view name : words(names)) {
      const Field field = fields[name];
      if (!field || has_word(own, name)) continue;
      std::string value = field.json();
      if (value.ends_with(".0")) value.resize(value.size() - 2);
      if (!has_word(idle, value)) field.refuse(formatted("is not supported{}", advice));
    }
  }
}

}  // namespace plancha::server
