#include <algorithm>
#include <array>

#include "base/error.h"
#include "plancha/llm.h"
#include "text/tokenizer.h"

namespace plancha {
namespace {

// The tokens that go before the prefix, before the suffix, and before the text that is to be written.
struct GapSyntax {
  std::string_view prefix, suffix, middle;
};

constexpr GapSyntax kGapSyntaxes[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},  // Qwen, CodeGemma, Granite 4
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},        // StarCoder, Granite Code
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},  // DeepSeek
};

// A model ends the middle with one of these, though its generation_config.json may name only a turn's end.
constexpr std::string_view kGapEnds[] = {"<|endoftext|>", "<|fim_pad|>", "<|repo_name|>",
                                         "<|file_sep|>",  "<file_sep>",  "<|file_separator|>"};

const GapSyntax* gap_syntax(const text::Tokenizer& pipeline) {
  for (const GapSyntax& it : kGapSyntaxes)
    if (pipeline.find(it.prefix) && pipeline.find(it.suffix) && pipeline.find(it.middle)) return &it;
  return nullptr;
}

}  // namespace

bool can_fill_in(const Tokenizer& tokenizer) { return gap_syntax(tokenizer.pipeline()) != nullptr; }

Stream LLM::fill_in(std::span<const std::string> prefixes, std::string_view suffix,
                    const GenerateOptions& options) const {
  const text::Tokenizer& pipeline = tokenizer().pipeline();
  const ModelInfo& info = model().info();
  const GapSyntax* syntax = gap_syntax(pipeline);
  if (syntax == nullptr)
    fail(ErrorKind::kUnsupported, "{} has no known tokens to fill in the middle, so it takes no 'suffix'",
         info.name);

  std::vector<Tokens> prompts;
  const std::string ending = formatted("{}{}{}", syntax->suffix, pipeline.quote(suffix), syntax->middle);
  for (const std::string& prefix : prefixes) {
    const std::string prompt = formatted("{}{}{}", syntax->prefix, pipeline.quote(prefix), ending);
    prompts.push_back(pipeline.encode(prompt, {.max_length = info.context, .quoted = true}).ids);
    if (std::ssize(prompts.back()) == info.context)
      fail(ErrorKind::kInvalidArgument, "the prompt and the suffix fill the context of {} tokens",
           info.context);
  }
  GenerateOptions ended = options;
  const auto end_with = [&](std::string_view token) {
    if (const auto id = pipeline.find(token); id && !options.eos_token_ids)
      ended.stop_token_ids.push_back(*id);
  };
  std::ranges::for_each(kGapEnds, end_with);
  std::ranges::for_each(std::array{syntax->prefix, syntax->suffix, syntax->middle}, end_with);
  return stream(std::move(prompts), ended);
}

}  // namespace plancha
