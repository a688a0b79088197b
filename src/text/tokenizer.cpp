#include "text/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "text/stream_decoder.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/unicode.h"
#include "text/tokenizer/word_model.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxTextBytes = size_t(1) << 28;

/// How many tokens of each text stay: the longer one loses them until both are as long.
std::pair<size_t, size_t> truncated_sizes(size_t first, size_t second, size_t room) {
  if (first + second <= room) return {first, second};
  const size_t shorter = std::min({first, second, room / 2});
  return first > second ? std::pair(room - shorter, shorter) : std::pair(shorter, room - shorter);
}

std::unique_ptr<WordModel> make_model(const ModelDescription& model) {
  if (model.tokens.size() == 0) fail(ErrorKind::kBadFile, "the vocabulary is empty");
  if (model.kind == ModelDescription::Kind::kBpe) return make_bpe(model);
  return model.kind == ModelDescription::Kind::kUnigram ? make_unigram(model) : make_word_piece(model);
}

}  // namespace

struct Tokenizer::Pipeline {
  explicit Pipeline(Description from) : description(std::move(from)) {
    naming_file(description.file, [&] {
      for (const Config& step : description.normalizers)
        normalizers.push_back(make_normalizer(step, description.charsmap));
      pre_tokenizers = make_pre_tokenizers(description.pre_tokenizers);
      model = make_model(description.model);
      decoders = make_decoders(description.decoders);
      index_added_tokens();
    });
  }

  void index_added_tokens() {
    size = description.model.tokens.size();
    std::vector<AddedToken> raw, normalized, special;
    for (const AddedToken& token : description.added) {
      check_token(token.id, token.text);
      size = std::max(size, token.id + 1);
      added_by_id[token.id] = added_by_text[token.text] = &token;
      if (token.special) special.push_back(token);
      (token.normalized ? normalized : raw).push_back(token);
      if (token.normalized) normalized.back().text = normalize(token.text);
    }
    raw_tokens = AddedTokenFinder(std::move(raw));
    normalized_tokens = AddedTokenFinder(std::move(normalized));
    special_tokens = AddedTokenFinder(std::move(special));
  }

  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const Normalizer& normalizer : normalizers) {
      result = normalizer(result);
      check_growth(text.size(), result.size());
    }
    return result;
  }

  /// A vocabulary may hold a special token as one of its words too, which a user's text must not become.
  void spell_out_special_tokens(std::vector<int32_t>& ids, size_t first) const {
    const auto is_live = [&](int32_t id) { return id != description.model.unknown && is_special(id); };
    const auto found = std::find_if(ids.begin() + int64_t(first), ids.end(), is_live);
    const std::vector<int32_t> rest(found, ids.end());
    ids.erase(found, ids.end());
    for (const int32_t id : rest) {
      if (!is_live(id)) {
        ids.push_back(id);
        continue;
      }
      Words characters{std::string(description.model.tokens[id])};
      for (size_t at = 0; at < characters.text.size(); characters.ends.push_back(at))
        next_character(characters.text, at);
      model->encode(characters, ids);
    }
  }

  bool is_special(int32_t id) const {
    const auto added = added_by_id.find(id);
    return added != added_by_id.end() && added->second->special;
  }

  std::vector<int32_t> tokenize(std::string_view text, bool quoted) const {
    if (text.size() > kMaxTextBytes)
      fail(ErrorKind::kInvalidArgument, "the text is over {} MiB", kMaxTextBytes >> 20);
    if (!is_utf8(text)) fail(ErrorKind::kInvalidArgument, "the text is not valid UTF-8");
    std::vector<int32_t> ids;
    raw_tokens.split(text, quoted, ids, [&](std::string_view raw) {
      const std::string normal = normalize(raw);
      normalized_tokens.split(normal, quoted, ids, [&](std::string_view part) {
        const bool starts_text = raw.data() == text.data() && part.data() == normal.data();
        const size_t first = ids.size();
        model->encode(
            split_words(pre_tokenizers, quoted ? unquote(part) : std::string(part), starts_text, part.size()),
            ids);
        if (quoted) spell_out_special_tokens(ids, first);
      });
    });
    return ids;
  }

  /// Of a long text, only as much as settles its first `wanted` tokens. 0 wants them all.
  std::vector<int32_t> tokenize_start(std::string_view text, bool quoted, size_t wanted) const {
    constexpr size_t kMargin = 1024;  // tokens before a cut, far more than it can change
    const bool cuts = wanted > 0 && !description.truncate_left;
    for (size_t size = 8 * (wanted + kMargin); cuts && 2 * size < text.size(); size *= 2) {
      for (int back = 0; back < 3 && is_continuation(text[size]); ++back) --size;
      std::vector<int32_t> ids = tokenize(text.substr(0, size), quoted);
      if (ids.size() > wanted + kMargin && is_utf8(text)) return ids;
    }
    return tokenize(text, quoted);
  }

  Encoding lay_out(const std::vector<LayoutPart>& layout, std::span<const int32_t> first,
                   std::span<const int32_t> second, const EncodeOptions& options) const {
    if (options.max_length > 0) {
      const auto is_special = [&](LayoutPart part) { return part.token >= 0 && options.add_special_tokens; };
      const auto specials = std::ranges::count_if(layout, is_special);
      if (specials > options.max_length) {
        fail(ErrorKind::kInvalidArgument, "a length of {} cannot hold {} special tokens", options.max_length,
             specials);
      }
      const auto [first_size, second_size] =
          truncated_sizes(first.size(), second.size(), options.max_length - specials);
      first = description.truncate_left ? first.last(first_size) : first.first(first_size);
      second = description.truncate_left ? second.last(second_size) : second.first(second_size);
    }
    Encoding encoding;
    for (const auto [token, type_id] : layout) {
      const std::span<const int32_t> text = token == LayoutPart::kFirstText ? first : second;
      if (token < 0) encoding.ids.insert(encoding.ids.end(), text.begin(), text.end());
      if (token >= 0 && options.add_special_tokens) encoding.ids.push_back(token);
      encoding.type_ids.resize(encoding.ids.size(), type_id);
    }
    return encoding;
  }

  Description description;
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  std::unique_ptr<WordModel> model;
  std::vector<Decoder> decoders;
  AddedTokenFinder raw_tokens, normalized_tokens, special_tokens;
  std::unordered_map<int32_t, const AddedToken*> added_by_id;
  std::unordered_map<std::string_view, const AddedToken*> added_by_text;
  int size = 0;
};

Tokenizer::Tokenizer(const Checkpoint& checkpoint)
    : pipeline_(std::make_unique<Pipeline>(checkpoint.vocabulary ? read_gguf_tokenizer(*checkpoint.vocabulary)
                                                                 : read_hub_tokenizer(checkpoint))) {}

Tokenizer::~Tokenizer() = default;

bool Tokenizer::exists(const Checkpoint& checkpoint) {
  return checkpoint.vocabulary || has_hub_tokenizer(checkpoint);
}

Encoding Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  return pipeline_->lay_out(pipeline_->description.single,
                            pipeline_->tokenize_start(text, options.quoted, std::max(options.max_length, 0)),
                            {}, options);
}

Encoding Tokenizer::encode_pair(std::string_view first, std::string_view second,
                                const EncodeOptions& options) const {
  // It matters which text has more tokens, so the second is read until that is known.
  const std::vector<int32_t> ids = pipeline_->tokenize(first, options.quoted);
  const size_t wanted = options.max_length > 0 ? std::max<size_t>(options.max_length, ids.size()) : 0;
  return pipeline_->lay_out(pipeline_->description.pair, ids,
                            pipeline_->tokenize_start(second, options.quoted, wanted), options);
}

std::string Tokenizer::quote(std::string_view text) const { return pipeline_->special_tokens.quote(text); }

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  StreamDecoder stream(*this);
  std::string text;
  for (const int32_t id : ids) {
    if (!skip_special_tokens || !is_special(id)) text += stream.push(id);
  }
  return text + stream.finish();
}

std::string Tokenizer::token_bytes(int32_t id, bool starts_text) const {
  const auto added = pipeline_->added_by_id.find(id);
  std::string bytes(added == pipeline_->added_by_id.end() ? pipeline_->description.model.tokens[id]
                                                          : added->second->text);
  const size_t size = bytes.size();
  if (size == 0) return bytes;
  for (const Decoder& decoder : pipeline_->decoders) {
    bytes = decoder(std::move(bytes), starts_text);
    check_growth(size, bytes.size());
  }
  // DeepSeek adds letters such as ü, which in a byte-level vocabulary would stand for a byte that UTF-8
  // lacks.
  const bool is_letter =
      added != pipeline_->added_by_id.end() && size == 2 && bytes.size() == 1 && uint8_t(bytes[0]) >= 0x80;
  return is_letter ? added->second->text : bytes;
}

bool Tokenizer::cleans_up_spaces() const { return pipeline_->description.clean_up_spaces; }

int Tokenizer::size() const { return pipeline_->size; }

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  const auto added = pipeline_->added_by_text.find(token);
  if (added != pipeline_->added_by_text.end()) return added->second->id;
  const int32_t id = pipeline_->description.model.tokens.find(token);
  return id == kNoToken ? std::nullopt : std::optional(id);
}

bool Tokenizer::is_special(int32_t id) const { return pipeline_->is_special(id); }

const std::map<std::string, std::string>& Tokenizer::special_tokens() const {
  return pipeline_->description.special_tokens;
}

const std::map<std::string, std::string>& Tokenizer::chat_templates() const {
  return pipeline_->description.chat_templates;
}

std::vector<int32_t> Tokenizer::turn_end_tokens() const {
  std::vector<int32_t> ids = pipeline_->description.turn_ends;
  const auto add = [&](std::string_view token) {
    const std::optional<int32_t> id = find(token);
    if (id && std::ranges::count(ids, *id) == 0) ids.push_back(*id);
  };
  if (special_tokens().contains("eos_token")) add(special_tokens().at("eos_token"));
  for (const auto& [name, source] : chat_templates()) {
    for (const char* token : {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>",
                              "<|end_of_turn|>", "<turn|>", "<|tool_response>", "<|eot|>"}) {
      if (source.find(token) != std::string::npos) add(token);
    }
  }
  return ids;
}

std::optional<int> Tokenizer::model_max_length() const { return pipeline_->description.max_length; }

GgufVocabulary Tokenizer::to_gguf() const { return write_gguf_tokenizer(pipeline_->description); }

}  // namespace plancha::text
