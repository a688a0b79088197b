#include "text/tokenizer/added_tokens.h"

#include <utility>

#include "text/tokenizer/unicode.h"

namespace plancha::text {

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::vector<Trie::Entry> entries;
  for (const AddedToken& token : tokens_) {
    entries.push_back({token.text, int32_t(entries.size())});
    first_bytes_[uint8_t(token.text[0])] = true;
    if (token.single_word && !word_character_) word_character_ = regex_pattern(R"(\w)");
  }
  first_bytes_[uint8_t(kQuoteMark[0])] = true;
  trie_ = Trie(std::move(entries));
}

bool AddedTokenFinder::stands_alone(std::string_view text, size_t begin, size_t end) const {
  size_t before = begin, after = end;
  if (begin > 0) previous_character(text, before);
  if (end < text.size()) next_character(text, after);
  const std::string neighbours =
      std::string(text.substr(before, begin - before)).append(text, end, after - end);
  bool alone = true;
  word_character_(neighbours, [&](size_t, size_t) { alone = false; });
  return alone;
}

void AddedTokenFinder::split(std::string_view text, bool quoted, std::vector<int32_t>& ids,
                             const std::function<void(std::string_view)>& between) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    if (!first_bytes_[uint8_t(text[at])]) {
      ++at;
    } else if (quoted && text.substr(at).starts_with(kQuoteMark)) {
      at += kQuoteMark.size() + 1;
    } else if (const Trie::Match match = trie_.longest_prefix(text.substr(at)); match.size == 0) {
      ++at;
    } else {
      const AddedToken& token = tokens_[match.value];
      const size_t begin = std::exchange(at, at + match.size);
      if (token.single_word && !stands_alone(text, begin, at)) continue;
      std::string_view before = text.substr(done, std::max(begin, done) - done);
      if (token.strip_left) before.remove_suffix(trailing_space(before));
      if (!before.empty()) between(before);
      ids.push_back(token.id);
      done = std::max(done, at);
      if (token.strip_right) done += leading_space(text.substr(done));
    }
  }
  if (done < text.size()) between(text.substr(done));
}

std::string AddedTokenFinder::quote(std::string_view text) const {
  std::string out;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (first_bytes_[uint8_t(text[0])] &&
        (text.starts_with(kQuoteMark) || trie_.longest_prefix(text).size > 0)) {
      out += kQuoteMark;
    }
    out += text[0];
  }
  return out;
}

std::string unquote(std::string_view text) {
  std::string out;
  for (size_t mark = 0; (mark = text.find(kQuoteMark)) != std::string_view::npos;) {
    out.append(text, 0, mark).append(text, mark + kQuoteMark.size(), 1);
    text.remove_prefix(std::min(text.size(), mark + kQuoteMark.size() + 1));
  }
  out += text;
  return out;
}

}  // namespace plancha::text
