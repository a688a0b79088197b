#include "drawing.h"

#include <random>

#include "support.h"
#include "text/tokenizer/unicode.h"

namespace plancha::fuzz {
namespace {

constexpr int32_t kEnd = 0;

/// Every byte, and some tokens that span the parts of a JSON text.
const text::Tokenizer& tokenizer() {
  static const text::Tokenizer instance([] {
    GgufVocabulary vocabulary{.model = "gpt2", .pre = "gpt-2", .tokens = {"<end>"}, .merges = {"a b"}};
    for (int byte = 0; byte < 256; ++byte)
      text::spell_bytes(std::string(1, char(byte)), vocabulary.tokens.emplace_back());
    for (const char* token : {"ab", "\":", "\",", "\"}", "{\"", "\"]", "]}", "10", "é中", "\\u00", "\n  ",
                              "a\"", "<|\"|>", "</parameter>", "</think>"}) {
      text::spell_bytes(token, vocabulary.tokens.emplace_back());
    }
    vocabulary.types.resize(vocabulary.tokens.size(), GgufVocabulary::Type::kNormal);
    vocabulary.types[kEnd] = GgufVocabulary::Type::kControl;
    return Checkpoint{.vocabulary = std::make_shared<GgufVocabulary>(vocabulary)};
  }());
  return instance;
}

}  // namespace

std::optional<std::string> draw_text(std::shared_ptr<const text::Grammar> grammar, std::string_view seed) {
  constexpr size_t kLongest = 300;
  static const auto index = text::index_tokens(tokenizer(), tokenizer().size());
  text::GrammarMatcher matcher(std::move(grammar), index, {kEnd});
  std::minstd_rand random(std::hash<std::string_view>()(seed));
  std::string reply;
  try {
    while (!matcher.finished()) {
      if (reply.size() >= kLongest) return {};
      auto token = int32_t(random() % 4 == 0 ? 257 + random() % (tokenizer().size() - 257)
                                             : random() % tokenizer().size());
      while (!matcher.allows(token)) token = (token + 1) % tokenizer().size();
      matcher.accept(token);
      if (token == kEnd) break;
      reply += tokenizer().token_bytes(token);
    }
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.contains("ways at once") || message.contains("more values than there are"),
            "some allowed token always continues the text");
    return {};
  }
  return reply;
}

}  // namespace plancha::fuzz
