#include <charconv>

#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

std::string join_with_spaces(std::string token, bool starts_text) {
  return starts_text ? token : " " + token;
}

Decoder word_piece(const Config& step) {
  return [prefix = short_setting(step, "prefix", "##"), clean = step.get<bool>("cleanup", true)](
             std::string token, bool starts_text) {
    if (!starts_text) token = token.starts_with(prefix) ? token.substr(prefix.size()) : " " + token;
    return clean ? clean_up_spaces(std::move(token)) : token;
  };
}

Decoder replace(const Config& step) {
  const auto from = step.get("pattern").get<std::string>("String");
  if (from.empty()) step.refuse("pattern", "is empty");
  return [from, to = short_setting(step, "content")](const std::string& token, bool) {
    return replace_all(token, from, to);
  };
}

/// After `fused`, the tokens are one text, so only the first is stripped.
Decoder strip(const Config& step, bool fused) {
  if (step.get<int>("stop", 0) != 0) step.refuse("stop", "is not supported", ErrorKind::kUnsupported);
  const std::string content = short_setting(step, "content");
  if (content.empty()) step.refuse("content", "is empty");
  return [=, count = step.get<int>("start", 0)](const std::string& token, bool starts_text) {
    std::string_view rest = token;
    for (int i = 0; i < count && (starts_text || !fused) && rest.starts_with(content); ++i) {
      rest.remove_prefix(content.size());
    }
    return std::string(rest);
  };
}

Decoder make_decoder(const Config& step, bool fused) {
  const auto type = step.get<std::string>("type");
  if (type == "WordPiece") return word_piece(step);
  if (type == "Replace") return replace(step);
  if (type == "Strip") return strip(step, fused);
  if (type == "ByteLevel") {
    return [](const std::string& token, bool) { return is_utf8(token) ? unspell_bytes(token) : token; };
  }
  if (type == "ByteFallback") {
    return [](const std::string& token, bool) {
      const std::optional<uint8_t> byte = fallback_byte(token);
      return byte ? std::string(1, char(*byte)) : token;
    };
  }
  if (type == "Metaspace") {
    return [settings = Metaspace(step)](const std::string& token, bool starts_text) {
      return replace_all(token, settings.mark, starts_text && settings.scheme != "never" ? "" : " ");
    };
  }
  refuse_step(step);
}

}  // namespace

std::optional<uint8_t> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  uint8_t byte = 0;
  return std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5] ? std::optional(byte)
                                                                          : std::nullopt;
}

std::string clean_up_spaces(std::string text) {
  for (const std::string_view spaced :
       {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"}) {
    if (text.find(spaced) != std::string::npos)
      text = replace_all(text, spaced, replace_all(spaced, " ", ""));
  }
  return text;
}

std::vector<Decoder> make_decoders(const Steps& steps) {
  if (steps.empty()) return {join_with_spaces};
  std::vector<Decoder> decoders;
  bool fused = false;
  for (const Config& step : steps) {
    const auto type = step.get<std::string>("type");
    if (type != "Fuse") decoders.push_back(make_decoder(step, fused));
    fused = fused || type == "Fuse" || type == "ByteLevel";
  }
  return decoders;
}

}  // namespace plancha::text
