#include "checkpoint/gguf_vocabulary.h"

#include <nlohmann/json.hpp>
#include <span>

#include "base/error.h"

namespace plancha {
namespace {

using Vocabulary = GgufVocabulary;

constexpr std::pair<const char*, std::optional<int32_t> Vocabulary::*> kIds[] = {
    {"tokenizer.ggml.cls_token_id", &Vocabulary::bos},
    {"tokenizer.ggml.bos_token_id", &Vocabulary::bos},
    {"tokenizer.ggml.eos_token_id", &Vocabulary::eos},
    {"tokenizer.ggml.unknown_token_id", &Vocabulary::unknown},
    {"tokenizer.ggml.seperator_token_id", &Vocabulary::separator},  // spelled so in the format
    {"tokenizer.ggml.padding_token_id", &Vocabulary::padding},
    {"tokenizer.ggml.mask_token_id", &Vocabulary::mask},
    {"tokenizer.ggml.eot_token_id", &Vocabulary::end_of_turn},
    {"tokenizer.ggml.eom_token_id", &Vocabulary::end_of_message}};

constexpr std::pair<const char*, std::optional<bool> Vocabulary::*> kFlags[] = {
    {"tokenizer.ggml.add_bos_token", &Vocabulary::add_bos},
    {"tokenizer.ggml.add_eos_token", &Vocabulary::add_eos},
    {"tokenizer.ggml.add_sep_token", &Vocabulary::add_separator},
    {"tokenizer.ggml.add_space_prefix", &Vocabulary::add_space_prefix},
    {"tokenizer.ggml.remove_extra_whitespaces", &Vocabulary::remove_extra_whitespaces},
    {"tokenizer.ggml.clean_spaces", &Vocabulary::clean_spaces},
    {"tokenizer.ggml.normalizer.nfc", &Vocabulary::nfc},
    {"tokenizer.ggml.normalizer.lowercase", &Vocabulary::lowercase},
    {"tokenizer.ggml.normalizer.strip_accents", &Vocabulary::strip_accents}};

constexpr std::pair<const char*, std::string Vocabulary::*> kTexts[] = {
    {"tokenizer.ggml.metaspace.prepend_scheme", &Vocabulary::prepend_scheme},
    {"plancha.tokenizer", &Vocabulary::record}};

constexpr std::string_view kTemplateKey = "tokenizer.chat_template";
constexpr const char* kCharsmapKey = "tokenizer.ggml.precompiled_charsmap";

template <class T>
std::vector<T> per_token(const Config& metadata, const char* key, size_t tokens) {
  auto list = metadata.get<std::vector<T>>(key, {});
  if (!list.empty() && list.size() != tokens)
    metadata.refuse(key, formatted("has {} entries for {} tokens", list.size(), tokens));
  return list;
}

}  // namespace

std::shared_ptr<const GgufVocabulary> read_gguf_vocabulary(const Config& metadata) {
  Vocabulary vocabulary{metadata.file(), metadata.get<std::string>("tokenizer.ggml.model", "none"),
                        metadata.get<std::string>("tokenizer.ggml.pre", "")};
  if (vocabulary.model == "none" || vocabulary.model == "no_vocab") return nullptr;
  vocabulary.tokens = metadata.get<std::vector<std::string>>("tokenizer.ggml.tokens");
  const size_t size = vocabulary.tokens.size();
  vocabulary.scores = per_token<float>(metadata, "tokenizer.ggml.scores", size);
  for (const int type : per_token<int>(metadata, "tokenizer.ggml.token_type", size))
    vocabulary.types.push_back(Vocabulary::Type(type));
  vocabulary.types.resize(size, Vocabulary::Type::kNormal);
  vocabulary.merges = metadata.get<std::vector<std::string>>("tokenizer.ggml.merges", {});
  if (const auto charsmap = metadata.find(kCharsmapKey)) {
    if (!charsmap->json().is_binary()) charsmap->refuse("", "must be an array of bytes");
    vocabulary.precompiled_charsmap.assign(charsmap->json().get_binary().begin(),
                                           charsmap->json().get_binary().end());
  }
  for (const auto& [key, member] : kIds) {
    const auto id = metadata.get<int64_t>(key, -1);
    if (id == -1 || id == UINT32_MAX) continue;  // older converters wrote these for "none"
    if (uint64_t(id) >= size) metadata.refuse(key, formatted("is {}, but there are {} tokens", id, size));
    vocabulary.*member = int32_t(id);
  }
  for (const auto& [key, member] : kFlags) vocabulary.*member = metadata.find<bool>(key);
  for (const auto& [key, member] : kTexts) vocabulary.*member = metadata.get<std::string>(key, "");
  for (const std::string& key : metadata.keys()) {
    if (!key.starts_with(kTemplateKey) || key == "tokenizer.chat_templates") continue;
    const std::string name = key == kTemplateKey ? "default" : key.substr(kTemplateKey.size() + 1);
    vocabulary.chat_templates[name] = metadata.get<std::string>(key);
  }
  return std::make_shared<const Vocabulary>(std::move(vocabulary));
}

void write_gguf_vocabulary(const GgufVocabulary& vocabulary, nlohmann::json& metadata) {
  metadata["tokenizer.ggml.model"] = vocabulary.model;
  metadata["tokenizer.ggml.pre"] = vocabulary.pre.empty() ? "default" : vocabulary.pre;
  metadata["tokenizer.ggml.tokens"] = vocabulary.tokens;
  metadata["tokenizer.ggml.token_type"] = vocabulary.types;
  if (!vocabulary.scores.empty()) metadata["tokenizer.ggml.scores"] = vocabulary.scores;
  if (!vocabulary.merges.empty()) metadata["tokenizer.ggml.merges"] = vocabulary.merges;
  if (const std::string& charsmap = vocabulary.precompiled_charsmap; !charsmap.empty())
    metadata[kCharsmapKey] = nlohmann::json::binary({charsmap.begin(), charsmap.end()});
  for (const auto& [key, member] : std::span(kIds).subspan(1))  // the first is only in older files
    if (vocabulary.*member) metadata[key] = *(vocabulary.*member);
  for (const auto& [key, member] : kFlags)
    if (vocabulary.*member) metadata[key] = *(vocabulary.*member);
  for (const auto& [key, member] : kTexts)
    if (!(vocabulary.*member).empty()) metadata[key] = vocabulary.*member;
  for (const auto& [name, text] : vocabulary.chat_templates) {
    metadata[name == "default" ? std::string(kTemplateKey) : formatted("{}.{}", kTemplateKey, name)] = text;
    if (name != "default") metadata["tokenizer.chat_templates"].push_back(name);
  }
}

}  // namespace plancha
