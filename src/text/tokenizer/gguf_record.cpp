#include "text/tokenizer/gguf_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/tokenizer/tokenizer_json.h"

namespace plancha::text {
namespace {

using Json = nlohmann::json;

constexpr std::pair<const char*, bool ModelDescription::*> kModelFlags[] = {
    {"ignore_merges", &ModelDescription::ignore_merges},
    {"byte_fallback", &ModelDescription::byte_fallback},
    {"fuse_unk", &ModelDescription::fuse_unknown}};

Json sequence(const Steps& steps, const char* members) {
  Json list = Json::array();
  for (const Config& step : steps)
    list.emplace_back(step.json()).erase("precompiled_charsmap");  // GGUF has it
  return {{"type", "Sequence"}, {members, list}};
}

Json post_processor(const Description& description) {
  Json step = {{"type", "TemplateProcessing"}, {"single", Json::array()}, {"pair", Json::array()}};
  for (const auto& [key, layout] : {std::pair("single", description.single), {"pair", description.pair}})
    for (const auto [token, type_id] : layout) {
      const std::string name = token >= 0                        ? std::to_string(token)
                               : token == LayoutPart::kFirstText ? "A"
                                                                 : "B";
      step[key].push_back({{token >= 0 ? "SpecialToken" : "Sequence", {{"id", name}, {"type_id", type_id}}}});
      if (token >= 0) step["special_tokens"][name]["ids"] = token;
    }
  return step;
}

Json added_tokens(std::vector<AddedToken> tokens) {
  std::ranges::sort(tokens, {}, &AddedToken::id);
  Json list = Json::array();
  for (const AddedToken& token : tokens) {
    Json& entry =
        list.emplace_back(Json{{"id", token.id}, {"content", token.text}, {"normalized", token.normalized}});
    for (const auto& [key, set] : {std::pair("special", token.special),
                                   {"single_word", token.single_word},
                                   {"lstrip", token.strip_left},
                                   {"rstrip", token.strip_right}})
      if (set) entry[key] = true;
  }
  return list;
}

Json settings_of(const Description& description) {
  Json settings = {{"normalizer", sequence(description.normalizers, "normalizers")},
                   {"pre_tokenizer", sequence(description.pre_tokenizers, "pretokenizers")},
                   {"decoder", sequence(description.decoders, "decoders")},
                   {"post_processor", post_processor(description)},
                   {"added_tokens", added_tokens(description.added)},
                   {"truncation", {{"direction", description.truncate_left ? "Left" : "Right"}}},
                   {"max_input_chars_per_word", description.model.max_word_characters},
                   {"model_max_length", description.max_length.value_or(0)}};
  for (const auto& [key, member] : kModelFlags) settings[key] = description.model.*member;
  return settings;
}

}  // namespace

std::string write_record(const Description& exact, const Description& implied) {
  Json record = settings_of(exact);
  const Json same = settings_of(implied);
  for (const auto& [key, value] : same.items())
    if (record[key] == value) record.erase(key);
  return record.empty() ? "" : record.dump();
}

void read_record(const Config& record, Description& description) {
  read_tokenizer_settings(record, description);
  for (const AddedToken& token : description.added)
    if (token.text.empty() || token.id >= description.model.tokens.size())
      record.refuse("added_tokens", "has one that the vocabulary lacks");
  ModelDescription& model = description.model;
  for (const auto& [key, member] : kModelFlags) model.*member = record.get<bool>(key, model.*member);
  model.max_word_characters = record.get<int>("max_input_chars_per_word", model.max_word_characters);
  if (const int limit = record.get<int>("model_max_length", 0); limit > 0) description.max_length = limit;
}

}  // namespace plancha::text
