#include "text/tokenizer/sentence_piece.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

// The file is a protocol buffer: ModelProto in SentencePiece's sentencepiece_model.proto.
namespace plancha::text {
namespace {

using Kind = ModelDescription::Kind;
using Piece = SentencePieceModel::Piece;
using Type = SentencePieceModel::Type;

[[noreturn]] void refuse_damaged() { fail(ErrorKind::kBadFile, "not a valid SentencePiece model"); }

/// One message's fields in turn. A field has a number or bytes; the other is left empty.
struct Fields {
  std::string_view rest;
  uint64_t tag = 0, number = 0;
  std::string_view bytes;

  bool next() {
    enum Wire { kVarying = 0, kFixed64 = 1, kCounted = 2, kFixed32 = 5 };
    if (rest.empty()) return false;
    const uint64_t key = varying(), wire = key & 7;
    tag = key >> 3;
    number = wire == kVarying ? varying() : 0;
    bytes = wire == kCounted ? take(varying()) : "";
    if (wire == kFixed32 || wire == kFixed64) {
      const std::string_view fixed = take(wire == kFixed32 ? 4 : 8);
      std::memcpy(&number, fixed.data(), fixed.size());
    } else if (wire != kVarying && wire != kCounted) {
      refuse_damaged();
    }
    return true;
  }

  std::string_view take(uint64_t size) {
    if (size > rest.size()) refuse_damaged();
    return std::exchange(rest, rest.substr(size)).substr(0, size);
  }

  // Seven bits a byte, the lowest first.
  uint64_t varying() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = uint8_t(take(1)[0]);
      value |= uint64_t(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    refuse_damaged();
  }
};

Piece read_piece(Fields field) {
  Piece piece;
  while (field.next()) {
    if (field.tag == 1) piece.text = field.bytes;
    if (field.tag == 2) piece.score = std::bit_cast<float>(uint32_t(field.number));
    if (field.tag == 3) piece.type = Type(int(field.number));
  }
  if (piece.text.empty() || std::isnan(piece.score)) refuse_damaged();
  return piece;
}

void read_trainer(Fields field, SentencePieceModel& model) {
  while (field.next()) {
    if (field.tag == 3 && field.number != 1 && field.number != 2)
      fail(ErrorKind::kUnsupported, "only SentencePiece's unigram and BPE models are supported");
    if (field.tag == 3) model.kind = field.number == 1 ? Kind::kUnigram : Kind::kBpe;
    if (field.tag == 24 && field.number != 0)
      fail(ErrorKind::kUnsupported, "treat_whitespace_as_suffix is not supported");
    if (field.tag == 35) model.byte_fallback = field.number != 0;
    if (field.tag == 41) model.bos = int32_t(field.number);
    if (field.tag == 42) model.eos = int32_t(field.number);
  }
}

void read_normalizer(Fields field, SentencePieceModel& model) {
  while (field.next()) {
    if (field.tag == 2) model.charsmap = field.bytes;
    if (field.tag == 3) model.add_dummy_prefix = field.number != 0;
    if (field.tag == 4) model.remove_extra_whitespaces = field.number != 0;
    if (field.tag == 5) model.escape_whitespaces = field.number != 0;
  }
}

void use_steps(const SentencePieceModel& source, bool legacy, Description& description) {
  const auto add = [](Steps& steps, std::string_view step) {
    steps.push_back(Config::parse(step, "tokenizer"));
  };
  Steps& normalizers = description.normalizers;
  description.charsmap = source.charsmap;
  if (!source.charsmap.empty()) add(normalizers, R"({"type": "Precompiled"})");
  if (source.remove_extra_whitespaces) {
    add(normalizers, R"({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})");
    add(normalizers, R"({"type": "Replace", "pattern": {"Regex": "\\A | \\z"}, "content": ""})");
  }
  if (source.escape_whitespaces) add(normalizers, kMarkSpacesStep);
  // As a step of the normaliser, a space would be put before added tokens too.
  if (source.add_dummy_prefix && legacy)
    add(normalizers, R"({"type": "Replace", "pattern": {"Regex": "\\A▁"}, "content": "▁▁"})");
  if (source.add_dummy_prefix) description.pre_tokenizers = metaspace_steps(legacy ? "always" : "first");
  description.decoders = byte_fallback_decoder(source.add_dummy_prefix);

  // A user-defined piece is always a token of its own.
  std::vector<std::string> whole;
  for (const Piece& piece : source.pieces)
    if (piece.type == Type::kUserDefined) whole.push_back(piece.text);
  description.model.ignore_merges = !whole.empty();
  if (!whole.empty())
    description.pre_tokenizers.emplace_back(
        nlohmann::json{{"type", "Split"}, {"pattern", {{"Strings", whole}}}}, "tokenizer");
}

}  // namespace

SentencePieceModel parse_sentence_piece(std::string_view bytes) {
  SentencePieceModel model, denormalizer;
  for (Fields field{bytes}; field.next();) {
    if (field.tag == 1) model.pieces.push_back(read_piece({field.bytes}));
    if (field.tag == 2) read_trainer({field.bytes}, model);
    if (field.tag == 3) read_normalizer({field.bytes}, model);
    if (field.tag == 5) read_normalizer({field.bytes}, denormalizer);
    check_token(std::ssize(model.pieces), "");
  }
  if (std::ranges::count(model.pieces, Type::kUnknown, &Piece::type) != 1) refuse_damaged();
  if (!denormalizer.charsmap.empty()) fail(ErrorKind::kUnsupported, "a denormaliser is not supported");
  return model;
}

void use_sentence_piece(const SentencePieceModel& source, bool legacy, Description& description) {
  ModelDescription& model = description.model;
  model = {.kind = source.kind,
           .tokens = TokenTable(source.pieces.size()),
           .fuse_unknown = true,
           .byte_fallback = source.byte_fallback};
  for (const auto& [text, score, type] : source.pieces) {
    const int32_t id = model.tokens.size();
    model.tokens.add(id, text);
    model.scores.push_back(score);
    if (type == Type::kUnknown) model.unknown = id;
    if (type == Type::kControl || type == Type::kUnknown) description.added.push_back({text, id, true});
  }
  if (source.kind == Kind::kBpe)
    model.derive_merges([&](int32_t id) {
      return source.pieces[id].type == Type::kNormal || source.pieces[id].type == Type::kUserDefined;
    });
  for (const auto& [name, id] :
       {std::pair("bos_token", source.bos), {"eos_token", source.eos}, {"unk_token", model.unknown}})
    if (!model.tokens[id].empty()) description.special_tokens[name] = model.tokens[id];
  use_steps(source, legacy, description);
}

}  // namespace plancha::text
