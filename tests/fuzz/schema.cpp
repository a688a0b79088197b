#include <random>

#include "support.h"
#include "text/grammar.h"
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
    for (const char* token :
         {"ab", "\":", "\",", "\"}", "{\"", "\"]", "]}", "10", "é中", "\\u00", "\n  ", "a\""}) {
      text::spell_bytes(token, vocabulary.tokens.emplace_back());
    }
    vocabulary.types.resize(vocabulary.tokens.size(), GgufVocabulary::Type::kNormal);
    vocabulary.types[kEnd] = GgufVocabulary::Type::kControl;
    return Checkpoint{.vocabulary = std::make_shared<GgufVocabulary>(vocabulary)};
  }());
  return instance;
}

}  // namespace

// The input is a schema, or after a slash a regular expression, and a text is drawn from it.
void test_input(std::string_view input) {
  static const auto index = text::index_tokens(tokenizer(), tokenizer().size());
  const bool plain = input.starts_with('/');
  text::GrammarMatcher matcher(plain ? text::compile_regex(input.substr(1)) : text::compile_schema(input),
                               index, {kEnd});
  std::minstd_rand random(std::hash<std::string_view>()(input));
  std::string reply;
  try {
    while (!matcher.finished() && reply.size() < 200) {
      const std::vector<uint32_t>& mask = matcher.allowed();
      auto token = int32_t(random() % 4 == 0 ? 257 : random() % tokenizer().size());
      while ((mask[token / 32] >> token % 32 & 1) == 0) token = (token + 1) % tokenizer().size();
      matcher.accept(token);
      if (token == kEnd) break;
      reply += tokenizer().token_bytes(token);
    }
  } catch (const Error& error) {
    const std::string_view message = error.what();
    return require(message.find("ways at once") != message.npos,
                   "some allowed token always continues the text");
  }
  require(plain || reply.size() >= 200 || is_json(reply), "a finished reply is JSON");
}

}  // namespace plancha::fuzz
