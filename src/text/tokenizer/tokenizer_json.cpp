#include "text/tokenizer/tokenizer_json.h"

#include <simdjson.h>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/named_pre_tokenizers.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

// The vocabulary and merges, which run to many megabytes, are read with simdjson; the rest as a Config.
namespace plancha::text {
namespace {

using simdjson::dom::element;
using Kind = ModelDescription::Kind;

constexpr size_t kMaxSteps = 16, kMaxLayoutParts = 64;
constexpr int kMaxTekkenSpecials = 1 << 16;

void read_json(std::string_view text, const std::function<void(element)>& read) {
  text = without_byte_order_mark(text);
  try {
    simdjson::dom::parser parser;
    read(parser.parse(text.data(), text.size()));
  } catch (const simdjson::simdjson_error& error) {
    fail(ErrorKind::kBadFile, "not a valid tokenizer file: {}", error.what());
  }
}

/// An object without its large members.
Config settings_of(simdjson::dom::object object, const std::string& file) {
  std::string text;
  for (const auto [key, value] : object) {
    if (key == "model" || key == "vocab" || key == "merges" || key.find_first_of("\\\"") != key.npos)
      continue;
    text += formatted("{}\"{}\":{}", text.empty() ? "" : ",", key, simdjson::minify(value));
  }
  return Config::parse("{" + text + "}", file);
}

std::string decode_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0, count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) fail(ErrorKind::kBadFile, "'{:.20}' is not base64", text);
    bits = bits << 6 | value;
    count += 6;
    if (count >= 8) bytes += char(bits >> (count -= 8));
  }
  return bytes;
}

void read_ids(simdjson::dom::object vocabulary, ModelDescription& model) {
  // size() saturates, but only above the limit on tokens.
  model.tokens = TokenTable(vocabulary.size());
  for (const auto [text, id] : vocabulary) model.tokens.add(int64_t(id), text);
}

void read_scores(simdjson::dom::array vocabulary, ModelDescription& model) {
  model.tokens = TokenTable(vocabulary.size());
  for (const element entry : vocabulary) {
    model.tokens.add(std::ssize(model.scores), std::string_view(entry.at(0)));
    model.scores.push_back(double(entry.at(1)));
  }
}

void read_bpe(const Config& settings, simdjson::dom::array merges, ModelDescription& model) {
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!settings.get<std::string>(key, "").empty())
      settings.refuse(key, "is not supported", ErrorKind::kUnsupported);
  }
  if (settings.get<double>("dropout", 0) != 0)
    settings.refuse("dropout", "is not supported", ErrorKind::kUnsupported);
  model.fuse_unknown = settings.get<bool>("fuse_unk", false);
  model.ignore_merges = settings.get<bool>("ignore_merges", false);
  model.merges.reserve(merges.size());
  for (const element merge : merges) {
    if (merge.is_string()) {
      model.add_merge(std::string_view(merge));
    } else {
      model.add_merge(std::string_view(merge.at(0)), std::string_view(merge.at(1)));
    }
  }
}

void read_model(simdjson::dom::object json, const std::string& file, ModelDescription& model) {
  const Config settings = settings_of(json, file);
  const element vocabulary = json["vocab"];
  // Early files name no type.
  const char* implied = vocabulary.is_array() ? "Unigram" : json["merges"].error() ? "WordPiece" : "BPE";
  const auto type = settings.get<std::string>("type", implied);
  model.byte_fallback = settings.get<bool>("byte_fallback", false);
  if (type == "Unigram") {
    model.kind = Kind::kUnigram;
    read_scores(vocabulary, model);
    model.unknown = settings.get<int>("unk_id", kNoToken);
    if (settings.has("unk_id") && model.tokens[model.unknown].empty())
      settings.refuse("unk_id", "is no token");
    return;
  }
  if (type != "BPE" && type != "WordPiece") {
    settings.refuse("type", settings.get("type").dump() + " is not supported", ErrorKind::kUnsupported);
  }
  read_ids(vocabulary, model);
  model.unknown = model.tokens.find(settings.get<std::string>("unk_token", ""));
  if (type == "BPE") return read_bpe(settings, json["merges"], model);
  model.kind = Kind::kWordPiece;
  model.continuation = settings.get<std::string>("continuing_subword_prefix", model.continuation);
  model.max_word_characters = settings.get<int>("max_input_chars_per_word", model.max_word_characters);
}

void flatten(const Config& step, std::string_view members, Steps& steps) {
  if (step.get<std::string>("type") != "Sequence") return steps.push_back(step);
  for (const Config& member : step.get<Steps>(members)) flatten(member, members, steps);
}

void read_steps(const Config& settings, std::string_view key, std::string_view members, Steps& steps) {
  if (!settings.has(key)) return;
  steps.clear();
  flatten(settings.get(key), members, steps);
  if (steps.size() > kMaxSteps) settings.refuse(key, formatted("has more than {} steps", kMaxSteps));
}

int32_t checked_id(int id) {
  check_token(id, "");
  return id;
}

std::vector<LayoutPart> read_layout(const Config& step, std::string_view key) {
  std::vector<LayoutPart> layout;
  for (const Config& part : step.get<std::vector<Config>>(key)) {
    const bool is_text = part.has("Sequence");
    const Config fields = part.get(is_text ? "Sequence" : "SpecialToken");
    const auto name = fields.get<std::string>("id");
    const int type_id = fields.get<int>("type_id", 0);
    if (is_text) {
      layout.push_back({name == "A" ? LayoutPart::kFirstText : LayoutPart::kSecondText, type_id});
    } else {
      for (const int id : step.get("special_tokens").get(name).get<std::vector<int>>("ids")) {
        layout.push_back({checked_id(id), type_id});
      }
    }
    if (layout.size() > kMaxLayoutParts)
      step.refuse(key, formatted("has more than {} parts", kMaxLayoutParts));
  }
  return layout;
}

void read_post_processor(const Config& step, Description& description) {
  const auto type = step.get<std::string>("type");
  const auto id = [&](std::string_view key) {
    const auto text_and_id = step.get<std::vector<Config>>(key);
    if (text_and_id.size() != 2) step.refuse(key, "is not a token and its id");
    return checked_id(text_and_id[1].as<int>());
  };
  if (type == "TemplateProcessing") {
    description.single = read_layout(step, "single");
    description.pair = read_layout(step, "pair");
  } else if (type == "BertProcessing") {
    description.enclose(id("cls"), id("sep"), kNoToken, 1);
  } else if (type == "RobertaProcessing") {
    description.enclose(id("cls"), id("sep"), id("sep"), 0);
  } else if (type != "ByteLevel") {
    refuse_step(step);
  }
}

}  // namespace

AddedToken read_added_token(const Config& token, bool special) {
  if (token.is_string()) return {.text = token.as<std::string>(), .special = special, .normalized = !special};
  special = token.get<bool>("special", special);
  return {.text = token.get<std::string>("content"),
          .id = token.get<int>("id", kNoToken),
          .special = special,
          .normalized = token.get<bool>("normalized", !special),
          .single_word = token.get<bool>("single_word", false),
          .strip_left = token.get<bool>("lstrip", false),
          .strip_right = token.get<bool>("rstrip", false)};
}

void read_tokenizer_json(std::string_view text, Description& description) {
  Config settings;
  read_json(text, [&](element root) {
    settings = settings_of(root, description.file);
    read_model(root["model"], description.file, description.model);
  });
  read_tokenizer_settings(settings, description);
  if (const Config* step = find_step(description.normalizers, "Precompiled")) {
    description.charsmap = decode_base64(step->get<std::string>("precompiled_charsmap"));
  }
}

void read_tokenizer_settings(const Config& settings, Description& description) {
  if (const auto tokens = settings.find<std::vector<Config>>("added_tokens")) {
    description.added.clear();
    for (const Config& token : *tokens) description.added.push_back(read_added_token(token, false));
  }
  read_steps(settings, "normalizer", "normalizers", description.normalizers);
  read_steps(settings, "pre_tokenizer", "pretokenizers", description.pre_tokenizers);
  read_steps(settings, "decoder", "decoders", description.decoders);
  Steps processors;
  read_steps(settings, "post_processor", "processors", processors);
  for (const Config& step : processors) read_post_processor(step, description);
  description.truncate_left =
      settings.get<Config>("truncation", {}).get<std::string>("direction", "") == "Left";
}

// Special tokens come first, then strings of bytes in the order in which they are merged.
void read_tekken_json(std::string_view text, Description& description) {
  read_json(text, [&](element root) {
    const Config settings = settings_of(root, description.file), config = settings.get("config");
    const auto named = settings.get<std::vector<Config>>("special_tokens");
    const int specials = config.get<int>("default_num_special_tokens", int(named.size()));
    if (specials < std::ssize(named) || specials > kMaxTekkenSpecials)
      config.refuse("default_num_special_tokens", "is out of range");
    const simdjson::dom::array vocabulary = root["vocab"];
    ModelDescription& model = description.model;
    model.tokens = TokenTable(specials + vocabulary.size());
    for (int id = 0; id < specials; ++id) {
      if (id < std::ssize(named) && named[id].get<int>("rank") != id)
        named[id].refuse("rank", "is out of order");
      model.tokens.add(id, id < std::ssize(named) ? named[id].get<std::string>("token_str")
                                                  : formatted("<SPECIAL_{}>", id));
      description.added.push_back({std::string(model.tokens[id]), id, true});
    }
    const int size = config.get<int>("default_vocab_size", kMaxTokens);
    for (const element entry : vocabulary) {
      std::string spelled;
      spell_bytes(decode_base64(std::string_view(entry["token_bytes"])), spelled);
      if (model.tokens.size() < size) model.tokens.add(model.tokens.size(), spelled);
    }
    for (int id = 0; id < model.tokens.size(); ++id) model.scores.push_back(-id);
    model.derive_merges([&](int32_t id) { return id >= specials; });
    model.ignore_merges = true;
    description.pre_tokenizers = byte_level_steps({config.get<std::string>("pattern")});
    description.decoders = byte_level_decoder();
    description.special_tokens = {
        {"bos_token", "<s>"}, {"eos_token", "</s>"}, {"pad_token", "<pad>"}, {"unk_token", "<unk>"}};
  });
}

void read_vocab_json(std::string_view text, ModelDescription& model) {
  read_json(text, [&](element root) { read_ids(root, model); });
}

}  // namespace plancha::text
