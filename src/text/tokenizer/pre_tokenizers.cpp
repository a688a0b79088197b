#include "base/error.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/steps.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

/// What becomes of the matches when a word is split.
enum class Matches { kRemoved, kIsolated, kContiguous, kMergedWithPrevious, kMergedWithNext };

Matches read_behavior(const Config& step) {
  const auto name = step.get<std::string>("behavior", "Isolated");
  if (name == "Removed") return Matches::kRemoved;
  if (name == "Isolated") return Matches::kIsolated;
  if (name == "Contiguous") return Matches::kContiguous;
  if (name == "MergedWithPrevious") return Matches::kMergedWithPrevious;
  if (name == "MergedWithNext") return Matches::kMergedWithNext;
  step.refuse("behavior", "is unknown");
}

/// Takes a word's parts, matched and not, from left to right.
struct Splitter {
  std::string_view word;
  Matches matches;
  Words& out;
  size_t done = 0;
  bool previous_matched = false;

  void take(size_t end, bool matched) {
    const bool joins = (matches == Matches::kContiguous && matched == previous_matched) ||
                       (matches == Matches::kMergedWithPrevious && matched && !previous_matched) ||
                       (matches == Matches::kMergedWithNext && !matched && previous_matched);
    if (matches != Matches::kRemoved || !matched) {
      if (joins && done > 0) out.ends.pop_back();
      out.text.append(word.data() + done, end - done);
      out.end_word();
    } else if (out.text.empty() && end > done) {
      out.starts_text = false;
    }
    done = end;
    previous_matched = matched;
  }
};

PreTokenizer split(Pattern pattern, Matches matches, bool invert = false) {
  return [=, pattern = std::move(pattern)](std::string_view word, bool, Words& out) {
    Splitter splitter{word, matches, out};
    pattern(word, [&splitter, invert](size_t begin, size_t end) {
      if (begin > splitter.done) splitter.take(begin, invert);
      splitter.take(end, !invert);
    });
    if (splitter.done < word.size()) splitter.take(word.size(), invert);
  };
}

PreTokenizer metaspace(const Config& step) {
  return [settings = Metaspace(step), splits = step.get<bool>("split", true)](std::string_view word,
                                                                              bool starts_text, Words& out) {
    const auto& [mark, scheme] = settings;
    const bool wanted = scheme[0] == 'a' || (scheme[0] == 'f' && starts_text);
    if (wanted && word[0] != ' ' && !word.starts_with(mark)) out.text += mark;
    for (size_t at = 0; at < word.size(); ++at) {
      const bool space = word[at] == ' ';
      if (splits && (space || (word[at] == mark[0] && word.substr(at).starts_with(mark)))) out.end_word();
      space ? out.text += mark : out.text += word[at];
    }
    out.end_word();
  };
}

void prefix_space(std::string_view word, bool /*starts_text*/, Words& out) {
  if (word[0] != ' ') out.text += ' ';
  out.text += word;
  out.end_word();
}

void spell(std::string_view word, bool /*starts_text*/, Words& out) {
  spell_bytes(word, out.text);
  out.end_word();
}

void append_stages(const Config& step, std::vector<PreTokenizer>& stages) {
  const auto type = step.get<std::string>("type");
  if (type == "ByteLevel") {
    if (step.get<bool>("add_prefix_space", false)) stages.emplace_back(prefix_space);
    if (step.get<bool>("use_regex", true))
      stages.push_back(split(regex_pattern(kGpt2Words), Matches::kIsolated));
    stages.emplace_back(spell);
  } else if (type == "Split") {
    stages.push_back(
        split(read_pattern(step.get("pattern")), read_behavior(step), step.get<bool>("invert", false)));
  } else if (type == "Metaspace") {
    stages.push_back(metaspace(step));
  } else if (type == "WhitespaceSplit" || type == "BertPreTokenizer") {
    stages.push_back(split(character_pattern(is_space), Matches::kRemoved));
    if (type == "BertPreTokenizer")
      stages.push_back(split(character_pattern(is_punctuation), Matches::kIsolated));
  } else if (type == "Whitespace") {
    stages.push_back(split(regex_pattern(R"(\w+|[^\w\s]+)"), Matches::kRemoved, true));
  } else if (type == "Punctuation") {
    stages.push_back(split(character_pattern(is_punctuation), read_behavior(step)));
  } else if (type == "Digits") {
    const bool single = step.get<bool>("individual_digits", false);
    stages.push_back(split(character_pattern(is_number), single ? Matches::kIsolated : Matches::kContiguous));
  } else {
    refuse_step(step);
  }
}

}  // namespace

Metaspace::Metaspace(const Config& step)
    : mark(short_setting(step, "replacement", "▁")),
      scheme(step.get<bool>("add_prefix_space", true) ? step.get<std::string>("prepend_scheme", "always")
                                                      : "never") {
  if (count_characters(mark) != 1) step.refuse("replacement", "is not one character");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    step.refuse("prepend_scheme", "is unknown");
}

std::vector<PreTokenizer> make_pre_tokenizers(const Steps& steps) {
  std::vector<PreTokenizer> stages;
  for (const Config& step : steps) append_stages(step, stages);
  return stages;
}

Words split_words(const std::vector<PreTokenizer>& stages, std::string text, bool starts_text,
                  size_t original_size) {
  Words words{std::move(text), {}, starts_text};
  words.end_word();
  for (const PreTokenizer& stage : stages) {
    Words next{.starts_text = words.starts_text};
    next.text.reserve(words.text.size());
    words.for_each([&](std::string_view word, bool first) { stage(word, first, next); });
    words = std::move(next);
    check_growth(original_size, words.text.size());
  }
  return words;
}

// NFKC's worst is 11 times.
void check_growth(size_t before, size_t after) {
  if (after > 32 * before + 256)
    fail(ErrorKind::kBadFile, "the tokenizer's steps make a text over 32 times longer");
}

}  // namespace plancha::text
