#include "api/sentence_input.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/chat/template.h"
#include "text/tokenizer/unicode.h"

namespace plancha {
namespace {

using PairTexts = std::span<const std::string_view>;

// What Qwen3-Reranker was trained on. Its first files do not have it, but its model card does.
constexpr std::string_view kRerankInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";
constexpr std::string_view kQwen3RerankForm =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    "Instruct "
    "provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n";

// For a template as llama.cpp has it: a text with {query} and {document}. A prompt replaces the instruction.
SentenceInput::Render form_filler(std::string form) {
  if (const size_t at = form.find(kRerankInstruction); at != form.npos)
    form.replace(at, kRerankInstruction.size(), "{instruction}");
  return [form = std::move(form)](const std::string& prompt, PairTexts texts) {
    if (!prompt.empty() && !form.contains("{instruction}"))
      fail(ErrorKind::kInvalidArgument, "this model's template has no place for a prompt");
    const std::pair<std::string_view, std::string_view> fields[] = {
        {"{instruction}", prompt.empty() ? kRerankInstruction : prompt},
        {"{query}", texts.front()},
        {"{document}", texts.back()}};
    std::string filled;
    for (std::string_view rest = form; !rest.empty();) {
      const auto* field =
          std::ranges::find_if(fields, [&](const auto& it) { return rest.starts_with(it.first); });
      const bool found = field != std::end(fields);
      filled += found ? field->second : rest.substr(0, 1);
      rest.remove_prefix(found ? field->first.size() : 1);
    }
    return filled;
  };
}

// As sentence-transformers guesses it, where the files do not say.
bool takes_parts(const text::Tokenizer& tokenizer) {
  const auto source = tokenizer.chat_templates().find("default");
  return source != tokenizer.chat_templates().end() &&
         std::ranges::any_of(std::array{"content[0]", ".type", "'type'", "\"type\"", "message.content["},
                             [&](const char* sign) { return source->second.contains(sign); });
}

SentenceInput::Render message_writer(const text::Tokenizer& tokenizer, const models::MessageForm& form) {
  const bool parts = form.format == "auto" ? takes_parts(tokenizer) : form.format != "flat";
  return [=, chat = text::ChatTemplate(tokenizer.chat_templates(), tokenizer.special_tokens())](
             const std::string& prompt, PairTexts texts) {
    using nlohmann::json;
    json messages;
    const auto add = [&](std::string_view role, std::string_view text) {
      messages.push_back(
          {{"role", role},
           {"content", parts ? json::array({{{"type", "text"}, {"text", text}}}) : json(text)}});
    };
    if (!prompt.empty()) add("system", prompt);
    add(texts.size() == 1 ? "user" : "query", texts.front());
    if (texts.size() > 1) add("document", texts.back());
    return chat.render({.messages = messages.dump(), .variables = form.variables.dump()},
                       form.add_generation_prompt);
  };
}

// A chat model's template may drop the roles that it does not know, or refuse them.
bool carries_pairs(const SentenceInput::Render& render) try {
  const auto of = [&](std::string_view query, std::string_view document) {
    return render("", std::array{query, document});
  };
  return of("a", "b") != of("c", "b") && of("a", "b") != of("a", "c");
} catch (const Error&) {
  return false;
}

SentenceInput::Render choose_template(const Checkpoint& checkpoint, const models::SentenceModules& modules,
                                      const text::Tokenizer& tokenizer) {
  const auto& templates = tokenizer.chat_templates();
  if (modules.verdict && templates.contains(models::kRerankTemplate) && !modules.messages)
    return form_filler(templates.at(models::kRerankTemplate));
  if (!modules.messages) return {};
  SentenceInput::Render render = message_writer(tokenizer, *modules.messages);
  const bool qwen3 =
      checkpoint.config.get<std::string>("model_type") == "qwen3" && tokenizer.find("<|im_start|>");
  return modules.verdict && qwen3 && !carries_pairs(render) ? form_filler(std::string(kQwen3RerankForm))
                                                            : render;
}

}  // namespace

SentenceInput::SentenceInput(const Checkpoint& checkpoint, const models::SentenceModules& modules,
                             const text::Tokenizer& tokenizer)
    : modules_(modules), tokenizer_(tokenizer), render_(choose_template(checkpoint, modules, tokenizer)) {}

void SentenceInput::check_pairs(std::string_view model) const {
  if (render_ && !carries_pairs(render_))
    fail(ErrorKind::kUnsupported, "{} cannot rerank: it has no chat template for a query and a document",
         model);
}

std::string SentenceInput::prompt(const std::optional<std::string>& given, const std::string& name) const {
  const std::string& chosen = name.empty() ? modules_.default_prompt : name;
  if (given || chosen.empty()) return given.value_or("");
  if (!modules_.prompts.contains(chosen))
    fail(ErrorKind::kInvalidArgument, "this model has no prompt named '{}'", chosen);
  return modules_.prompts.at(chosen);
}

text::Encoding SentenceInput::encode(const std::string& prompt, PairTexts texts, int max_length) const {
  std::vector<std::string> own(texts.begin(), texts.end());
  if (!render_) {
    own.front().insert(0, prompt);
    for (std::string& text : own)
      if (modules_.lower_case && text::is_utf8(text)) text = text::lowercase(text);
    return own.size() == 1 ? tokenizer_.encode(own[0], {.max_length = max_length})
                           : tokenizer_.encode_pair(own[0], own[1], {.max_length = max_length});
  }
  // A document that spells a special token must not end its own turn, and answer for the model.
  const auto quoted = [&](std::string_view text) {
    if (!text::is_utf8(text)) fail(ErrorKind::kInvalidArgument, "the text is not valid UTF-8");
    return tokenizer_.quote(text);
  };
  for (std::string& text : own) text = quoted(text);
  const std::string instruction = quoted(prompt);
  const std::vector<std::string_view> views(own.begin(), own.end());
  text::Encoding encoding = tokenizer_.encode(
      render_(instruction, views), {.add_special_tokens = false, .max_length = max_length, .quoted = true});
  std::vector<int32_t>& ids = encoding.ids;
  if (std::ssize(ids) == max_length && (!modules_.messages || modules_.messages->restore_suffix)) {
    const std::vector<int32_t> closing = closing_tokens(instruction, texts.size());
    std::copy_n(closing.rbegin(), std::min(closing.size(), ids.size()), ids.rbegin());
  }
  return encoding;
}

// They are what the template ends with, whatever its texts are.
std::vector<int32_t> SentenceInput::closing_tokens(const std::string& prompt, size_t texts) const {
  const auto tokens_with = [&](std::string_view filler) {
    return tokenizer_
        .encode(render_(prompt, std::vector(texts, filler)), {.add_special_tokens = false, .quoted = true})
        .ids;
  };
  const std::vector<int32_t> one = tokens_with("0"), other = tokens_with("1 2 3 4");
  const auto [first, second] = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend());
  if (first == one.rend() || second == other.rend()) return {};
  return {first.base(), one.end()};
}

int SentenceInput::unpooled(const std::string& prompt, int max_length) const {
  if (modules_.pool_prompt || prompt.empty() || render_) return 0;
  const std::vector<int32_t> tokens = encode(prompt, std::array{std::string_view()}, max_length).ids;
  return int(tokens.size()) - (!tokens.empty() && tokenizer_.is_special(tokens.back()) ? 1 : 0);
}

models::SentenceModules reranker_modules(const Checkpoint& checkpoint) {
  models::SentenceModules modules = models::read_sentence_modules(checkpoint);
  if (!models::is_causal_lm(checkpoint.config) ||
      models::sentence_head(checkpoint) != models::SentenceHead::kNone)
    return modules;
  const text::Tokenizer tokenizer(checkpoint);
  const auto yes = tokenizer.find("yes"), no = tokenizer.find("no");
  if (!yes || !no)
    fail(ErrorKind::kUnsupported, "{} cannot rerank: it has no classifier, and no tokens 'yes' and 'no'",
         checkpoint.name);
  modules.scores = true;
  modules.verdict = {*yes, no};
  modules.messages.emplace();
  return modules;
}

}  // namespace plancha
