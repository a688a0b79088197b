#include "text/tokenizer/named_pre_tokenizers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/tokenizer/steps.h"

namespace plancha::text {
namespace {

// DeepSeek LLM's letters: those of the scripts that have capitals.
constexpr std::string_view kCasedLetters =
    R"(A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1BA}\x{1BC}-\x{1BF}\x{1C4}-\x{293}\x{295}-\x{2AF})"
    R"(\x{370}-\x{373}\x{376}\x{377}\x{37B}-\x{37D}\x{37F}\x{386}\x{388}-\x{38A}\x{38C}\x{38E}-\x{3A1})"
    R"(\x{3A3}-\x{3F5}\x{3F7}-\x{481}\x{48A}-\x{52F}\x{531}-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13F5})"
    R"(\x{13F8}-\x{13FD}\x{1C90}-\x{1CBA}\x{1CBD}-\x{1CBF}\x{1D00}-\x{1D2B}\x{1D6B}-\x{1D77}\x{1D79}-)"
    R"(\x{1D9A}\x{1E00}-\x{1F15}\x{1F18}-\x{1F1D}\x{1F20}-\x{1F45}\x{1F48}-\x{1F4D}\x{1F50}-\x{1F57})"
    R"(\x{1F59}\x{1F5B}\x{1F5D}\x{1F5F}-\x{1F7D}\x{1F80}-\x{1FB4}\x{1FB6}-\x{1FBC}\x{1FBE}\x{1FC2}-\x{1FC4})"
    R"(\x{1FC6}-\x{1FCC}\x{1FD0}-\x{1FD3}\x{1FD6}-\x{1FDB}\x{1FE0}-\x{1FEC}\x{1FF2}-\x{1FF4}\x{1FF6}-)"
    R"(\x{1FFC}\x{2102}\x{2107}\x{210A}-\x{2113}\x{2115}\x{2119}-\x{211D}\x{2124}\x{2126}\x{2128}\x{212A}-)"
    R"(\x{212D}\x{212F}-\x{2134}\x{2139}\x{213C}-\x{213F}\x{2145}-\x{2149}\x{214E}\x{2183}\x{2184}\x{2C00}-)"
    R"(\x{2C7B}\x{2C7E}-\x{2CE4}\x{2CEB}-\x{2CEE}\x{2CF2}\x{2CF3}\x{A640}-\x{A66D}\x{A680}-\x{A69B}\x{A722})"
    R"(-\x{A76F}\x{A771}-\x{A787}\x{A78B}-\x{A78E}\x{AB70}-\x{ABBF}\x{FB00}-\x{FB06}\x{FB13}-\x{FB17})"
    R"(\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80})"
    R"(-\x{10CB2}\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943})";

// Any two of the named pre-tokenizers cut this differently.
constexpr std::string_view kProbe =
    "It's WE'LL don't McRiver HTTPServer x=y+1 `a` $5 (a) a/b .\n/c ?!\r\n\r\n 1 12 123 1234567 3.14 a1 ٣٣٣٣ "
    "²½ "
    "café cafe\u0301 \u0301. ΟΔΟΣ привет 中文a かなカナ 한국어 हिन्दी ！“q” 😀 _a_ <b>\t\tc \n \n  d\u00a0e   "
    "1  ";

std::vector<NamedPreTokenizer> make_table() {
  const std::string contraction = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))", lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string digit = R"(\p{N})", digits = R"(\p{N}{1,3})", spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string gpt2(kGpt2Words), line = R"([\r\n])", asian = "[一-龥ࠀ-一가-퟿]+";
  const auto gpt4 = [&](std::string_view letter, const std::string& number) {
    return byte_level_steps({formatted(R"({0}|{1}[{2}]+|{3}| ?[^\s{2}\p{{N}}]+[\r\n]*{4})", contraction, lead,
                                       letter, number, spaces)});
  };
  const auto by_case = [&](const std::string& ending, const std::string& number) {
    return byte_level_steps({formatted(
        R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{5})", lead,
        R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending, number, spaces)});
  };
  const Steps plain = parse_steps(R"([{"type": "ByteLevel"}])");
  const Steps llama3 = gpt4(R"(\p{L})", digits), qwen2 = gpt4(R"(\p{L})", digit),
              gpt4o = by_case(contraction + "?", digits);
  return {
      {{"gpt-2", "roberta-bpe", "phi-2", "olmo", "mpt", "granite-docling"}, plain},
      {.names = {"modern-bert"}, .steps = plain, .nfc = true},
      {{"smollm", "starcoder", "refact", "command-r", "minerva-7b"},
       parse_steps(R"([{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}])")},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"},
       .steps = llama3,
       .ignore_merges = true,
       .add_bos = true},
      {{"smaug-bpe", "dbrx"}, llama3},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .steps = qwen2, .nfc = true},
      {{"stablelm2"}, qwen2},
      {.names = {"qwen35"}, .steps = gpt4(R"(\p{L}\p{M})", digit), .nfc = true},
      {.names = {"tekken", "pixtral"}, .steps = by_case("", digit), .ignore_merges = true, .add_bos = true},
      {{"gpt-4o", "llama4"}, gpt4o},
      {{"deepseek-llm"},
       byte_level_steps({line, formatted(R"(\s?[{}]+)", kCasedLetters),
                         R"(\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+)", R"((?<!\s)\s+$)", asian, digit})},
      {{"deepseek-coder"}, byte_level_steps({line, R"(\s?\p{L}+)", R"(\s?\p{P}+)", asian, digit})},
      {{"deepseek-v3"},
       byte_level_steps(
           {digits, R"([一-龥\x{3040}-\x{30FF}]+)",
            R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
                spaces})},
      {{"falcon"}, byte_level_steps({R"([\p{P}$+<=>^~|`]+)", gpt2, "[0-9]{3}"})},
      {{"default", ""}, byte_level_steps({R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9]{3}"})},
  };
}

const std::vector<NamedPreTokenizer>& table() {
  static const std::vector<NamedPreTokenizer> rows = make_table();
  return rows;
}

std::vector<std::string> cut_probe(const Steps& steps) {
  std::vector<std::string> cut;
  split_words(make_pre_tokenizers(steps), std::string(kProbe), true, kProbe.size())
      .for_each([&](std::string_view word, bool) { cut.emplace_back(word); });
  return cut;
}

}  // namespace

const NamedPreTokenizer& find_pre_tokenizer(std::string_view name) {
  for (const NamedPreTokenizer& known : table())
    if (std::ranges::contains(known.names, name)) return known;
  fail(ErrorKind::kUnsupported, "the pre-tokenizer {} is not supported", name);
}

void use_pre_tokenizer(std::string_view name, Description& description) {
  const NamedPreTokenizer& named = find_pre_tokenizer(name);
  description.pre_tokenizers = named.steps;
  if (named.nfc) description.normalizers = parse_steps(R"([{"type": "NFC"}])");
  description.model.ignore_merges = named.ignore_merges;
}

const NamedPreTokenizer* match_pre_tokenizer(const Description& description) {
  const std::vector<std::string> wanted = cut_probe(description.pre_tokenizers);
  const auto likeness = [&](const NamedPreTokenizer& named) {
    return std::pair(named.ignore_merges == description.model.ignore_merges,
                     named.nfc == (find_step(description.normalizers, "NFC") != nullptr));
  };
  const NamedPreTokenizer* best = nullptr;
  for (const NamedPreTokenizer& named : table())
    if ((!best || likeness(named) > likeness(*best)) && cut_probe(named.steps) == wanted) best = &named;
  return best;
}

Steps byte_level_steps(const std::vector<std::string>& patterns) {
  nlohmann::json steps;
  for (const std::string& pattern : patterns)
    steps.push_back({{"type", "Split"}, {"pattern", {{"Regex", pattern}}}});
  steps.push_back({{"type", "ByteLevel"}, {"use_regex", false}});
  return Config(std::move(steps), "tokenizer").as<Steps>();
}

}  // namespace plancha::text
