#include <algorithm>
#include <climits>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer/unicode.h"

// A folder's tokenizer as AutoTokenizer loads it. For several classes, transformers takes the vocabulary
// from the files but the steps from the class and tokenizer_config.json.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Names = std::map<std::string, std::string>;

/// The older files hold a vocabulary and no steps.
bool is_whole(const Description& description) { return description.file.ends_with("tokenizer.json"); }

std::vector<std::string_view> lines_of(std::string_view text) {
  text = without_byte_order_mark(text);
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    lines.push_back(line.substr(0, line.find_last_not_of(" \t\r") + 1));
  }
  return lines;
}

void read_vocab_txt(std::string_view text, ModelDescription& model) {
  const std::vector<std::string_view> lines = lines_of(text);
  model.kind = Kind::kWordPiece;
  model.tokens = TokenTable(lines.size());
  for (const std::string_view line : lines) model.tokens.add(model.tokens.size(), line);
}

void read_merges_txt(std::string_view text, ModelDescription& model) {
  for (const std::string_view line : lines_of(text)) {
    if (!line.empty() && !line.starts_with("#version")) model.add_merge(line);
  }
}

void read_vocabulary(const Checkpoint& checkpoint, Description& description) {
  const auto read = [&](std::string_view name, const std::function<void(std::string_view)>& reader) {
    std::optional<std::string> text = checkpoint.read_file(name);
    if (!text) return false;
    description.file = (checkpoint.folder / name).string();
    naming_file(description.file, [&] { reader(*text); });
    return true;
  };
  ModelDescription& model = description.model;
  const bool found =
      read("tokenizer.json", [&](std::string_view text) { read_tokenizer_json(text, description); }) ||
      read("vocab.txt", [&](std::string_view text) { read_vocab_txt(text, model); }) ||
      (read("vocab.json", [&](std::string_view text) { read_vocab_json(text, model); }) &&
       read("merges.txt", [&](std::string_view text) { read_merges_txt(text, model); }));
  if (!found) {
    fail(ErrorKind::kNotFound, "{} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt",
         checkpoint.name);
  }
}

/// Such as "Bert", for BertTokenizerFast. Empty if the files are to be followed as they are.
std::string class_of(const Config& settings, const Config& config, const Description& description) {
  static const Names by_model_type{{"bert", "Bert"},   {"distilbert", "Bert"},       {"gpt2", "GPT2"},
                                   {"qwen2", "Qwen2"}, {"qwen3", "Qwen2"},           {"roberta", "Roberta"},
                                   {"t5", "T5"},       {"xlm-roberta", "XLMRoberta"}};
  const auto model_type = config.get<std::string>("model_type", "");
  auto name = settings.get<std::string>("tokenizer_class", config.get<std::string>("tokenizer_class", ""));
  if (name.empty() && by_model_type.contains(model_type)) name = by_model_type.at(model_type);
  name.resize(std::min(name.size(), name.find("Tokenizer")));
  if (name == "DistilBert") name = "Bert";

  // Some repositories name a class that does not fit their vocabulary.
  const Kind kind = description.model.kind;
  const bool byte_level = !is_whole(description) || find_step(description.decoders, "ByteLevel");
  const bool fits = kind == Kind::kWordPiece ? name == "Bert"
                    : kind == Kind::kUnigram ? name == "T5" || name == "XLMRoberta"
                    : byte_level             ? name == "GPT2" || name == "Qwen2" || name == "Roberta"
                                             : name == "Llama" && model_type != "mistral";
  if (!fits && !is_whole(description)) {
    fail(ErrorKind::kUnsupported, "{} needs a tokenizer.json: its tokenizer class is not supported",
         description.file);
  }
  return fits ? name : "";
}

Names default_names(std::string_view name) {
  const std::string end = "<|endoftext|>";
  if (name == "GPT2") return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (name == "Qwen2") return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
  if (name == "Llama") return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (name == "T5") return {{"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}};
  if (name == "Bert") {
    return {{"unk_token", "[UNK]"},
            {"sep_token", "[SEP]"},
            {"pad_token", "[PAD]"},
            {"cls_token", "[CLS]"},
            {"mask_token", "[MASK]"}};
  }
  if (name.empty()) return {};
  return {{"bos_token", "<s>"}, {"eos_token", "</s>"},  {"unk_token", "<unk>"},  {"sep_token", "</s>"},
          {"cls_token", "<s>"}, {"pad_token", "<pad>"}, {"mask_token", "<mask>"}};
}

/// Gathers added tokens from the files in turn. New ones take the next free id, as in `tokenizers`.
class AddedTokens {
 public:
  explicit AddedTokens(Description& description)
      : description_(description), next_id_(description.model.tokens.size()) {
    add_by_id(std::exchange(description.added, {}));
  }

  /// Each replaces any of the same text.
  void add_by_id(std::vector<AddedToken> tokens) {
    std::ranges::stable_sort(tokens, {}, &AddedToken::id);
    for (AddedToken& token : tokens) {
      if (token.text.empty()) continue;
      AddedToken& known = find_or_add(token);
      token.id = known.id;
      known = token;
    }
  }

  AddedToken& find_or_add(AddedToken token) {
    const auto [place, is_new] = places_.emplace(token.text, description_.added.size());
    if (is_new) {
      token.id = description_.model.tokens.find(token.text);
      if (token.id == kNoToken) token.id = next_id_++;
      description_.added.push_back(std::move(token));
    }
    return description_.added[place->second];
  }

 private:
  Description& description_;
  int32_t next_id_;
  std::unordered_map<std::string, size_t> places_;
};

std::vector<AddedToken> listed_tokens(const Checkpoint& checkpoint, const Config& settings,
                                      const Description& description) {
  std::vector<AddedToken> tokens;
  if (const auto by_id = settings.find("added_tokens_decoder")) {
    for (const std::string& id : by_id->keys()) {
      tokens.push_back(read_added_token(by_id->get(id), false));
      tokens.back().id = int32_t(std::strtol(id.c_str(), nullptr, 10));
    }
  } else if (!is_whole(description)) {
    const Config by_text = checkpoint.read_config("added_tokens.json").value_or(Config());
    for (const std::string& text : by_text.keys()) {
      tokens.push_back({.text = text, .id = by_text.get<int>(text), .normalized = true});
    }
  }
  return tokens;
}

/// Returns the ids of "bos_token" and the like.
std::map<std::string, int32_t> read_added_tokens(const Checkpoint& checkpoint, const Config& settings,
                                                 const Names& defaults, Description& description) {
  AddedTokens added(description);
  added.add_by_id(listed_tokens(checkpoint, settings, description));
  // Only files from before added_tokens_decoder rely on the map.
  const Config map = settings.has("added_tokens_decoder")
                         ? Config()
                         : checkpoint.read_config("special_tokens_map.json").value_or(Config());
  const auto source = [&](std::string_view key) { return map.has(key) ? map : settings; };
  std::map<std::string, int32_t> ids;
  for (const char* key :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    AddedToken token{.special = true};
    if (defaults.contains(key) && !settings.is_null(key)) token.text = defaults.at(key);
    if (source(key).has(key)) token = read_added_token(source(key).get(key), true);
    ids[key] = kNoToken;
    if (token.text.empty()) continue;
    AddedToken& known = added.find_or_add(token);
    known.special = true;
    ids[key] = known.id;
    description.special_tokens[key] = token.text;
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!source(key).has(key)) continue;
    const Config list = source(key).get(key);
    std::vector<Config> tokens = list.is_object() ? std::vector<Config>() : list.as<std::vector<Config>>();
    if (list.is_object())
      std::ranges::transform(list.keys(), std::back_inserter(tokens),
                             [&](auto& name) { return list.get(name); });
    for (const Config& entry : tokens) {
      if (AddedToken token = read_added_token(entry, true); !token.text.empty()) added.find_or_add(token);
    }
  }
  return ids;
}

// transformers 5 would replace a pre-tokenizer of several steps too. That loses steps which the model was
// trained with, such as SmolLM2's split at digits, so here those stay as tokenizer.json has them.
void use_byte_level_steps(std::string_view name, const Config& settings, Description& description) {
  description.decoders = byte_level_decoder();
  if (name == "Qwen2" && description.pre_tokenizers.empty()) {
    use_pre_tokenizer("qwen2", description);
  } else if (name != "Qwen2" && description.pre_tokenizers.size() <= 1) {
    description.pre_tokenizers = parse_steps(formatted(R"([{{"type": "ByteLevel", "add_prefix_space": {}}}])",
                                                       settings.get<bool>("add_prefix_space", false)));
  }
}

void use_llama_steps(const Config& settings, Description& description) {
  const bool prefix = settings.get<bool>("add_prefix_space", true);
  const char* scheme = !prefix ? "never" : settings.get<bool>("legacy", false) ? "always" : "first";
  description.normalizers.clear();
  description.pre_tokenizers =
      parse_steps(formatted(R"([{{"type": "Metaspace", "prepend_scheme": "{}", "split": false}}])", scheme));
  description.decoders = byte_fallback_decoder(prefix);
  description.model.byte_fallback = true;
}

void apply_class(std::string_view name, const Config& settings, std::map<std::string, int32_t> ids,
                 Description& description) {
  if (name == "Bert") {
    const bool lowercase = settings.get<bool>("do_lower_case", true);
    use_bert_steps(description, lowercase, settings.get<bool>("strip_accents", lowercase),
                   settings.get<bool>("tokenize_chinese_chars", true));
    description.model.unknown = ids["unk_token"];
    description.enclose(ids["cls_token"], ids["sep_token"], kNoToken, 1);
  } else if (name == "T5") {
    use_unigram_steps(description, true);
    description.enclose(kNoToken, ids["eos_token"], kNoToken, 0);
  } else if (name == "XLMRoberta") {
    use_unigram_steps(description, settings.get<bool>("add_prefix_space", true));
    description.enclose(ids["bos_token"], ids["eos_token"], ids["eos_token"], 0);
  } else if (name == "Llama") {
    use_llama_steps(settings, description);
  } else if (!name.empty()) {
    use_byte_level_steps(name, settings, description);
    if (name == "Roberta") description.enclose(ids["cls_token"], ids["sep_token"], ids["sep_token"], 0);
  }
}

Names read_chat_templates(const Checkpoint& checkpoint, const Config& settings) {
  Names templates;
  if (auto text = checkpoint.read_file("chat_template.jinja"))
    templates["default"] = without_byte_order_mark(*text);
  if (auto text = checkpoint.read_file("additional_chat_templates/tool_use.jinja"))
    templates["tool_use"] = without_byte_order_mark(*text);
  if (!templates.empty()) return templates;
  for (const Config& entry : settings.get<std::vector<Config>>("chat_template", {})) {
    if (entry.is_string()) return {{"default", entry.as<std::string>()}};
    templates[entry.get<std::string>("name")] = entry.get<std::string>("template");
  }
  return templates;
}

}  // namespace

Description read_hub_tokenizer(const Checkpoint& checkpoint) {
  Description description;
  read_vocabulary(checkpoint, description);
  const Config settings = checkpoint.read_config("tokenizer_config.json").value_or(Config());
  const std::string name = class_of(settings, checkpoint.config, description);
  apply_class(name, settings, read_added_tokens(checkpoint, settings, default_names(name), description),
              description);

  description.chat_templates = read_chat_templates(checkpoint, settings);
  if (const auto side = settings.find<std::string>("truncation_side"))
    description.truncate_left = side == "left";
  description.clean_up_spaces =
      description.model.kind != Kind::kBpe && settings.get<bool>("clean_up_tokenization_spaces", false);
  // transformers writes 1e30 for no limit.
  const double limit = settings.get<double>("model_max_length", settings.get<double>("max_len", 0));
  if (limit >= 1 && limit < INT_MAX) description.max_length = int(limit);
  return description;
}

}  // namespace plancha::text
