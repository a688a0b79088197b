#include <algorithm>
#include <climits>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/named_pre_tokenizers.h"
#include "text/tokenizer/sentence_piece.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer/unicode.h"

// A folder's tokenizer as AutoTokenizer loads it. For several classes, transformers takes the vocabulary
// from the files but the steps from the class and tokenizer_config.json.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Names = std::map<std::string, std::string>;

constexpr std::array<std::string_view, 3> kSentencePieceFiles = {"tokenizer.model", "spiece.model",
                                                                 "sentencepiece.bpe.model"};
constexpr int kMaxSentinels = 1 << 16;

/// Other files say nothing of added tokens, nor of those that enclose a text.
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

/// Some classes number their tokens otherwise than the file does.
void arrange_pieces(std::string_view name, const Config& settings,
                    std::vector<SentencePieceModel::Piece>& pieces) {
  using enum SentencePieceModel::Type;
  if (name == "T5") {
    const int count = settings.get<int>("extra_ids", 100);
    if (count > kMaxSentinels) settings.refuse("extra_ids", formatted("is over {}", kMaxSentinels));
    for (int i = count; i-- > 0;) pieces.push_back({formatted("<extra_id_{}>", i), 0, kControl});
  } else if (name == "XLMRoberta") {
    pieces.erase(pieces.begin(), pieces.begin() + std::min<int64_t>(std::ssize(pieces), 3));
    pieces.insert(
        pieces.begin(),
        {{"<s>", 0, kControl}, {"<pad>", 0, kControl}, {"</s>", 0, kControl}, {"<unk>", 0, kUnknown}});
    pieces.push_back({"<mask>", 0, kControl});
  }
}

void read_sentence_piece(std::string_view bytes, const Checkpoint& checkpoint, const Config& settings,
                         std::string_view name, Description& description) {
  SentencePieceModel model = parse_sentence_piece(bytes);
  arrange_pieces(name, settings, model.pieces);
  // A config may give a use, and a name, to pieces that were kept spare.
  std::set<std::string> texts;
  for (const auto& piece : model.pieces) texts.insert(piece.text);
  for (const AddedToken& token : listed_tokens(checkpoint, settings, description))
    if (size_t(token.id) < model.pieces.size() && !token.text.empty() && !texts.contains(token.text))
      model.pieces[token.id].text = token.text;
  use_sentence_piece(model, settings.get<bool>("legacy", true), description);
  // These classes look for user-defined pieces as they do for any added token.
  for (int32_t id = 0; (name == "Llama" || name == "Gemma") && id < std::ssize(model.pieces); ++id)
    if (model.pieces[id].type == SentencePieceModel::Type::kUserDefined)
      description.added.push_back({model.pieces[id].text, id});
}

void read_vocabulary(const Checkpoint& checkpoint, const Config& settings, std::string_view class_name,
                     Description& description) {
  const auto read = [&](std::string_view name, const std::function<void(std::string_view)>& reader) {
    // Of the others a model has one at most, and any client that fetches its tokenizer takes that one.
    if (name != "tokenizer.json" && !checkpoint.has_file(name)) return false;
    std::optional<std::string> text = checkpoint.read_file(name);
    if (!text) return false;
    description.file = (checkpoint.folder / name).string();
    naming_file(description.file, [&] { reader(*text); });
    return true;
  };
  ModelDescription& model = description.model;
  const bool found =
      read("tokenizer.json", [&](std::string_view text) { read_tokenizer_json(text, description); }) ||
      read("tekken.json", [&](std::string_view text) { read_tekken_json(text, description); }) ||
      std::ranges::any_of(kSentencePieceFiles,
                          [&](std::string_view file) {
                            return read(file, [&](std::string_view bytes) {
                              read_sentence_piece(bytes, checkpoint, settings, class_name, description);
                            });
                          }) ||
      read("vocab.txt", [&](std::string_view text) { read_vocab_txt(text, model); }) ||
      (read("vocab.json", [&](std::string_view text) { read_vocab_json(text, model); }) &&
       read("merges.txt", [&](std::string_view text) { read_merges_txt(text, model); }));
  if (!found) {
    fail(ErrorKind::kNotFound,
         "{} has no tokenizer.json, tekken.json, SentencePiece model, vocab.txt, or vocab.json with "
         "merges.txt",
         checkpoint.name);
  }
}

/// Such as "Bert", for BertTokenizerFast. Empty if the files are to be followed as they are.
std::string declared_class(const Checkpoint& checkpoint, const Config& settings) {
  const Config& config = checkpoint.config;
  static const Names by_model_type{
      {"bert", "Bert"},       {"distilbert", "Bert"}, {"electra", "Bert"},          {"nomic_bert", "Bert"},
      {"gemma", "Gemma"},     {"gemma2", "Gemma"},    {"gemma3", "Gemma"},          {"gemma3_text", "Gemma"},
      {"gpt2", "GPT2"},       {"mpnet", "MPNet"},     {"qwen2", "Qwen2"},           {"qwen3", "Qwen2"},
      {"roberta", "Roberta"}, {"t5", "T5"},           {"xlm-roberta", "XLMRoberta"}};
  // For these transformers passes over the class that the files name.
  static const std::set<std::string> classless{"granite",   "granitemoe", "granitemoehybrid",
                                               "ministral", "ministral3", "mistral",
                                               "mistral3",  "modernbert", "phi3"};
  const auto model_type = config.get<std::string>("model_type", "");
  auto name = settings.get<std::string>("tokenizer_class", config.get<std::string>("tokenizer_class", ""));
  if (name.empty() && by_model_type.contains(model_type)) name = by_model_type.at(model_type);
  name.resize(std::min(name.size(), name.find("Tokenizer")));
  const bool has_steps = checkpoint.has_file("tokenizer.json") || !checkpoint.has_file("merges.txt");
  if (model_type == "qwen3_5" || (model_type == "qwen3_5_text" && name.empty()))
    return "Qwen3_5";  // its files say Qwen2
  if (name == "DistilBert" || name == "Electra") return "Bert";
  return name == "PreTrained" || (classless.contains(model_type) && has_steps) ? "" : name;
}

bool is_qwen(std::string_view name) { return name == "Qwen2" || name == "Qwen3_5"; }

/// Some repositories name a class that does not fit their vocabulary.
std::string fitting_class(const std::string& name, const Description& description) {
  const Kind kind = description.model.kind;
  const bool has_steps = is_whole(description) || !description.decoders.empty();
  const bool byte_level = !has_steps || find_step(description.decoders, "ByteLevel");
  const bool fits = kind == Kind::kWordPiece ? name == "Bert" || name == "MPNet"
                    : kind == Kind::kUnigram ? name == "T5" || name == "XLMRoberta"
                    : byte_level             ? name == "GPT2" || is_qwen(name) || name == "Roberta"
                                             : name == "Llama" || name == "Gemma";
  // A class that we do not know may number or cut a SentencePiece model's tokens in its own way.
  if (!fits && (!has_steps || (description.file.ends_with(".model") && !name.empty()))) {
    fail(ErrorKind::kUnsupported, "{} needs a tokenizer.json: its tokenizer class is not supported",
         description.file);
  }
  return fits ? name : "";
}

Names default_names(std::string_view name) {
  const std::string end = "<|endoftext|>";
  if (name == "GPT2") return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (is_qwen(name)) return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
  if (name == "Llama") return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (name == "Gemma")
    return {{"bos_token", "<bos>"},
            {"eos_token", "<eos>"},
            {"unk_token", "<unk>"},
            {"pad_token", "<pad>"},
            {"mask_token", "<mask>"}};
  if (name == "T5") return {{"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}};
  if (name == "Bert") {
    return {{"unk_token", "[UNK]"},
            {"sep_token", "[SEP]"},
            {"pad_token", "[PAD]"},
            {"cls_token", "[CLS]"},
            {"mask_token", "[MASK]"}};
  }
  return {{"bos_token", "<s>"},    {"eos_token", "</s>"}, {"unk_token", name == "MPNet" ? "[UNK]" : "<unk>"},
          {"sep_token", "</s>"},   {"cls_token", "<s>"},  {"pad_token", "<pad>"},
          {"mask_token", "<mask>"}};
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
  if (is_qwen(name) && description.pre_tokenizers.empty()) {
    use_pre_tokenizer(name == "Qwen2" ? "qwen2" : "qwen35", description);
  } else if (!is_qwen(name) && description.pre_tokenizers.size() <= 1) {
    description.pre_tokenizers = parse_steps(formatted(R"([{{"type": "ByteLevel", "add_prefix_space": {}}}])",
                                                       settings.get<bool>("add_prefix_space", false)));
  }
}

void use_llama_steps(const Config& settings, Description& description) {
  const bool prefix = settings.get<bool>("add_prefix_space", true);
  const char* scheme = !prefix ? "never" : settings.get<bool>("legacy", false) ? "always" : "first";
  description.normalizers.clear();
  description.pre_tokenizers = metaspace_steps(scheme);
  description.decoders = byte_fallback_decoder(prefix);
}

void use_gemma_steps(Description& description) {
  description.normalizers = parse_steps(formatted("[{}]", kMarkSpacesStep));
  description.pre_tokenizers.clear();
  description.decoders = byte_fallback_decoder(false);
}

void apply_class(std::string_view name, const Config& settings, std::map<std::string, int32_t> ids,
                 Description& description) {
  if (!is_whole(description)) {
    const int32_t bos = settings.get<bool>("add_bos_token", description.file.ends_with("tekken.json"))
                            ? ids["bos_token"]
                            : kNoToken;
    description.enclose(bos, settings.get<bool>("add_eos_token", false) ? ids["eos_token"] : kNoToken, bos,
                        1);
  }
  // Mistral Small 3's tokenizer.json has another model's pattern.
  if (settings.get<bool>("fix_mistral_regex", false) && find_step(description.pre_tokenizers, "ByteLevel"))
    description.pre_tokenizers = find_pre_tokenizer("tekken").steps;
  if (name == "Bert" || name == "MPNet") {
    const bool lowercase = settings.get<bool>("do_lower_case", true);
    use_bert_steps(description, lowercase, settings.get<bool>("strip_accents", lowercase),
                   settings.get<bool>("tokenize_chinese_chars", true));
    description.model.unknown = ids["unk_token"];
    description.enclose(ids["cls_token"], ids["sep_token"], name == "Bert" ? kNoToken : ids["sep_token"],
                        name == "Bert");
  } else if (name == "T5") {
    use_unigram_steps(description, true);
    description.enclose(kNoToken, ids["eos_token"], kNoToken, 0);
  } else if (name == "XLMRoberta") {
    use_unigram_steps(description, settings.get<bool>("add_prefix_space", true));
    description.enclose(ids["bos_token"], ids["eos_token"], ids["eos_token"], 0);
  } else if (name == "Llama" || name == "Gemma") {
    name == "Llama" ? use_llama_steps(settings, description) : use_gemma_steps(description);
    description.model.byte_fallback = true;
    description.model.ignore_merges = false;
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
  // A model that also takes images may keep its template with its processor alone.
  const bool elsewhere = !settings.has("chat_template") && checkpoint.has_file("chat_template.json");
  const Config source = elsewhere ? *checkpoint.read_config("chat_template.json") : settings;
  for (const Config& entry : source.get<std::vector<Config>>("chat_template", {})) {
    if (entry.is_string()) return {{"default", entry.as<std::string>()}};
    templates[entry.get<std::string>("name")] = entry.get<std::string>("template");
  }
  return templates;
}

}  // namespace

bool has_hub_tokenizer(const Checkpoint& checkpoint) {
  const auto has = [&](std::string_view file) { return checkpoint.has_file(file); };
  return checkpoint.find_file("tokenizer.json") || has("tekken.json") || has("vocab.txt") ||
         has("merges.txt") || std::ranges::any_of(kSentencePieceFiles, has);
}

Description read_hub_tokenizer(const Checkpoint& checkpoint) {
  Description description;
  const Config settings = checkpoint.read_config("tokenizer_config.json").value_or(Config());
  const std::string declared = declared_class(checkpoint, settings);
  read_vocabulary(checkpoint, settings, declared, description);
  const std::string name = fitting_class(declared, description);
  const Names of_file = std::exchange(description.special_tokens, {});
  apply_class(
      name, settings,
      read_added_tokens(checkpoint, settings, name.empty() ? of_file : default_names(name), description),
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
