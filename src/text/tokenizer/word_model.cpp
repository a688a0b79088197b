#include "text/tokenizer/word_model.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/trie.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

/// The tokens that start with `prefix`, without it.
Trie trie_of(const TokenTable& tokens, std::string_view prefix = {}) {
  std::vector<Trie::Entry> entries;
  for (int32_t id = 0; id < tokens.size(); ++id) {
    if (tokens[id].starts_with(prefix)) entries.push_back({tokens[id].substr(prefix.size()), id});
  }
  return Trie(std::move(entries));
}

/// The longest token first. A word with a part that no token fits is unknown as a whole.
class WordPiece final : public WordModel {
 public:
  explicit WordPiece(const ModelDescription& description)
      : WordModel(description),
        starts_(trie_of(description.tokens)),
        continuations_(trie_of(description.tokens, description.continuation)) {}

  void encode(const Words& words, std::vector<int32_t>& ids) const override {
    words.for_each([&](std::string_view word, bool) {
      const size_t before = ids.size();
      if (append_pieces(word, ids)) return;
      ids.resize(before);
      ids.push_back(unknown());
    });
  }

 private:
  bool append_pieces(std::string_view word, std::vector<int32_t>& ids) const {
    const size_t limit = description_.max_word_characters;
    if (word.size() > limit && count_characters(word) > limit) return false;
    for (const Trie* trie = &starts_; !word.empty(); trie = &continuations_) {
      const Trie::Match match = trie->longest_prefix(word);
      if (match.size == 0) return false;
      ids.push_back(match.value);
      word.remove_prefix(match.size);
    }
    return true;
  }

  Trie starts_, continuations_;
};

/// The likeliest tokens, by Viterbi's algorithm.
class Unigram final : public WordModel {
 public:
  explicit Unigram(const ModelDescription& description)
      : WordModel(description),
        trie_(trie_of(description.tokens)),
        unknown_score_(std::ranges::min(description.scores) - 10) {}

  void encode(const Words& words, std::vector<int32_t>& ids) const override {
    std::vector<Path> best;
    words.for_each([&](std::string_view word, bool) {
      find_paths(word, best);
      append_path(word, best, ids);
    });
  }

 private:
  /// The best way to a place in the word, by its last token.
  struct Path {
    double score = 0;
    int32_t token = kNoToken;
    uint32_t token_size = 0;
  };

  void find_paths(std::string_view word, std::vector<Path>& best) const {
    best.assign(word.size() + 1, {});
    for (size_t at = 0; at < word.size(); at += character_size(word[at])) {
      const auto offer = [&](size_t size, int32_t token, double score) {
        Path& path = best[at + size];
        score += best[at].score;
        if (path.token_size == 0 || score > path.score) path = {score, token, uint32_t(size)};
      };
      bool known = false;
      trie_.prefixes(word.substr(at), [&](size_t size, int32_t token) {
        offer(size, token, description_.scores[token]);
        known = known || size == character_size(word[at]);
      });
      if (!known) offer(character_size(word[at]), unknown(), unknown_score_);
    }
  }

  void append_path(std::string_view word, const std::vector<Path>& best, std::vector<int32_t>& ids) const {
    const auto first = std::ssize(ids);
    for (size_t end = word.size(), begin = 0; end > 0; end = begin) {
      begin = end - best[end].token_size;
      int32_t token = best[end].token;
      if (token == description_.unknown) {
        while (begin > 0 && best[begin].token == token) begin -= best[begin].token_size;
        const std::string_view run = word.substr(begin, end - begin);
        const int32_t whole = description_.tokens.find(run);
        if (whole != kNoToken) token = whole;
        if (whole == kNoToken && append_bytes(std::string(run.rbegin(), run.rend()), ids)) continue;
      }
      ids.push_back(token);
    }
    std::reverse(ids.begin() + first, ids.end());
  }

  Trie trie_;
  double unknown_score_;
};

}  // namespace

WordModel::WordModel(const ModelDescription& description) : description_(description) {
  for (int byte = 0; byte < 256; ++byte) {
    byte_tokens_[byte] =
        description.byte_fallback ? description.tokens.find(formatted("<0x{:02X}>", byte)) : kNoToken;
  }
}

bool WordModel::append_bytes(std::string_view text, std::vector<int32_t>& ids) const {
  if (std::ranges::any_of(text, [&](uint8_t byte) { return byte_tokens_[byte] == kNoToken; })) return false;
  for (const uint8_t byte : text) ids.push_back(byte_tokens_[byte]);
  return true;
}

int32_t WordModel::unknown() const {
  if (description_.unknown == kNoToken) {
    fail(ErrorKind::kInvalidArgument, "the text has a character for which the tokenizer has no token");
  }
  return description_.unknown;
}

std::unique_ptr<WordModel> make_word_piece(const ModelDescription& description) {
  return std::make_unique<WordPiece>(description);
}

std::unique_ptr<WordModel> make_unigram(const ModelDescription& description) {
  return std::make_unique<Unigram>(description);
}

}  // namespace plancha::text
