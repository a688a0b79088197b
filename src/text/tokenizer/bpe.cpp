#include <algorithm>
#include <atomic>
#include <bit>
#include <queue>

#include "text/tokenizer/unicode.h"
#include "text/tokenizer/word_model.h"

namespace plancha::text {
namespace {

/// Merges by their two tokens. Of two for one pair, the later counts.
class MergeTable {
 public:
  explicit MergeTable(const std::vector<Merge>& merges)
      : slots_(std::bit_ceil(merges.size() + merges.size() / 2 + 1), Merge{kNoToken}) {
    for (const Merge& merge : merges) slots_[slot_of(merge.left, merge.right)] = merge;
  }

  const Merge* find(int32_t left, int32_t right) const {
    const Merge& merge = slots_[slot_of(left, right)];
    return merge.left == kNoToken ? nullptr : &merge;
  }

 private:
  size_t slot_of(int32_t left, int32_t right) const {
    for (size_t at = (uint64_t(left) << 24 | uint32_t(right)) * 0x9e3779b97f4a7c15 >> 38;; ++at) {
      at &= slots_.size() - 1;
      if (slots_[at].left == kNoToken || (slots_[at].left == left && slots_[at].right == right)) return at;
    }
  }

  std::vector<Merge> slots_;  // open addressing; the count is a power of two
};

/// Merges a word's symbols, lowest rank first and then leftmost, in time n log n.
class Merger {
 public:
  explicit Merger(const MergeTable& table) : table_(table) {}

  /// Rewrites the ids from `first` on.
  void merge(std::vector<int32_t>& ids, size_t first) {
    symbols_ = std::span(ids).subspan(first);
    const int count = int(symbols_.size());
    links_.resize(count);
    for (int at = 0; at < count; ++at) links_[at] = {at - 1, at + 1};
    for (int at = 0; at < count; ++at) propose(at);
    while (!queue_.empty()) {
      const uint64_t place = queue_.top();
      queue_.pop();
      const int at = int(uint32_t(place));
      const Merge* merge = links_[at].merge;
      if (merge != nullptr && uint64_t(merge->rank) == place >> 32) join(at, merge->merged);
    }
    for (int at = 0; at < count; at = links_[at].next) ids[first++] = symbols_[at];
    ids.resize(first);
  }

 private:
  struct Link {
    int previous, next;
    const Merge* merge = nullptr;  // of this symbol and the next
  };

  void propose(int at) {
    Link& link = links_[at];
    link.merge = link.next < std::ssize(symbols_) ? table_.find(symbols_[at], symbols_[link.next]) : nullptr;
    if (link.merge != nullptr) queue_.push(uint64_t(link.merge->rank) << 32 | at);
  }

  void join(int at, int32_t merged) {
    Link& link = links_[at];
    symbols_[at] = merged;
    links_[link.next].merge = nullptr;
    link.next = links_[link.next].next;
    if (link.next < std::ssize(symbols_)) links_[link.next].previous = at;
    if (link.previous >= 0) propose(link.previous);
    propose(at);
  }

  const MergeTable& table_;
  std::span<int32_t> symbols_;
  std::vector<Link> links_;
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue_;  // a rank above a place
};

class Bpe final : public WordModel {
 public:
  explicit Bpe(const ModelDescription& description)
      : WordModel(description), merges_(description.merges), merges_whole_(description.tokens.size()) {
    const TokenTable& tokens = description.tokens;
    for (char32_t character = 0; character < characters_.size(); ++character) {
      std::string text;
      append_character(text, character);
      characters_[character] = tokens.find(text);
    }
    cuts_at_marks_ = !description.ignore_merges && tokens.find(kSpaceMark) != kNoToken;
    for (const Merge& merge : description.merges) {
      const std::string_view left = tokens[merge.left];
      if (!cuts_at_marks_ || !tokens[merge.right].starts_with(kSpaceMark) || left.ends_with(kSpaceMark))
        continue;
      joins_mark_[uint8_t(left.back())] = true;
      // These stand for other text than their own.
      if (merge.left == description.unknown || fallback_byte(left)) cuts_at_marks_ = false;
    }
  }

  void encode(const Words& words, std::vector<int32_t>& ids) const override {
    Merger merger(merges_);
    words.for_each([&](std::string_view word, bool) {
      for (size_t size = 0; !word.empty(); word.remove_prefix(size)) {
        size = cuts_at_marks_ ? first_cut(word) : word.size();
        encode_word(word.substr(0, size), merger, ids);
      }
    });
  }

 private:
  size_t first_cut(std::string_view text) const {
    size_t at = 0;
    do {
      while (text.substr(at).starts_with(kSpaceMark)) at += kSpaceMark.size();
      at = std::min(text.find(kSpaceMark, at), text.size());
    } while (at < text.size() && joins_mark_[uint8_t(text[at - 1])]);
    return at;
  }

  void encode_word(std::string_view word, Merger& merger, std::vector<int32_t>& ids) const {
    const int32_t whole = description_.tokens.find(word);
    if (whole != kNoToken &&
        (description_.ignore_merges || merges_whole_[whole].load(std::memory_order_relaxed))) {
      return ids.push_back(whole);
    }
    const size_t first = ids.size();
    append_characters(word, ids);
    merger.merge(ids, first);
    if (ids.size() == first + 1 && ids.back() == whole)
      merges_whole_[whole].store(true, std::memory_order_relaxed);
  }

  void append_characters(std::string_view word, std::vector<int32_t>& ids) const {
    bool after_unknown = false;
    for (size_t at = 0; at < word.size();) {
      const std::string_view text = word.substr(at, character_size(word[at]));
      const char32_t character = next_character(word, at);
      const int32_t id =
          character < characters_.size() ? characters_[character] : description_.tokens.find(text);
      if (id != kNoToken) ids.push_back(id);
      const bool is_unknown = id == kNoToken && !append_bytes(text, ids) && description_.unknown != kNoToken;
      if (is_unknown && !(after_unknown && description_.fuse_unknown)) ids.push_back(description_.unknown);
      after_unknown = is_unknown;
    }
  }

  MergeTable merges_;
  std::array<int32_t, 512> characters_{};  // enough for the byte-level alphabet
  /// SentencePiece gives a whole text as one word. It can be cut before spaces where no merge spans the cut.
  bool cuts_at_marks_ = false;
  std::array<bool, 256> joins_mark_{};  // by the byte before the space
  /// Tokens that merging has been seen to rebuild from their own text. Most words are one.
  mutable std::vector<std::atomic<bool>> merges_whole_;
};

}  // namespace

std::unique_ptr<WordModel> make_bpe(const ModelDescription& description) {
  return std::make_unique<Bpe>(description);
}

}  // namespace plancha::text
