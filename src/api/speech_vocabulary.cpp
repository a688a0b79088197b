#include "api/speech_vocabulary.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"
#include "base/error.h"

namespace plancha {
namespace {

struct Language {
  std::string_view code, name;
};

// clang-format off
constexpr Language kLanguages[] = {
    {"af", "afrikaans"}, {"am", "amharic"}, {"ar", "arabic"}, {"as", "assamese"}, {"az", "azerbaijani"},
    {"ba", "bashkir"}, {"be", "belarusian"}, {"bg", "bulgarian"}, {"bn", "bengali"}, {"bo", "tibetan"},
    {"br", "breton"}, {"bs", "bosnian"}, {"ca", "catalan"}, {"cs", "czech"}, {"cy", "welsh"},
    {"da", "danish"}, {"de", "german"}, {"el", "greek"}, {"en", "english"}, {"es", "spanish"},
    {"et", "estonian"}, {"eu", "basque"}, {"fa", "persian"}, {"fi", "finnish"}, {"fo", "faroese"},
    {"fr", "french"}, {"gl", "galician"}, {"gu", "gujarati"}, {"ha", "hausa"}, {"haw", "hawaiian"},
    {"he", "hebrew"}, {"hi", "hindi"}, {"hr", "croatian"}, {"ht", "haitian creole"}, {"hu", "hungarian"},
    {"hy", "armenian"}, {"id", "indonesian"}, {"is", "icelandic"}, {"it", "italian"}, {"ja", "japanese"},
    {"jw", "javanese"}, {"ka", "georgian"}, {"kk", "kazakh"}, {"km", "khmer"}, {"kn", "kannada"},
    {"ko", "korean"}, {"la", "latin"}, {"lb", "luxembourgish"}, {"ln", "lingala"}, {"lo", "lao"},
    {"lt", "lithuanian"}, {"lv", "latvian"}, {"mg", "malagasy"}, {"mi", "maori"}, {"mk", "macedonian"},
    {"ml", "malayalam"}, {"mn", "mongolian"}, {"mr", "marathi"}, {"ms", "malay"}, {"mt", "maltese"},
    {"my", "myanmar"}, {"ne", "nepali"}, {"nl", "dutch"}, {"nn", "nynorsk"}, {"no", "norwegian"},
    {"oc", "occitan"}, {"pa", "punjabi"}, {"pl", "polish"}, {"ps", "pashto"}, {"pt", "portuguese"},
    {"ro", "romanian"}, {"ru", "russian"}, {"sa", "sanskrit"}, {"sd", "sindhi"}, {"si", "sinhala"},
    {"sk", "slovak"}, {"sl", "slovenian"}, {"sn", "shona"}, {"so", "somali"}, {"sq", "albanian"},
    {"sr", "serbian"}, {"su", "sundanese"}, {"sv", "swedish"}, {"sw", "swahili"}, {"ta", "tamil"},
    {"te", "telugu"}, {"tg", "tajik"}, {"th", "thai"}, {"tk", "turkmen"}, {"tl", "tagalog"},
    {"tr", "turkish"}, {"tt", "tatar"}, {"uk", "ukrainian"}, {"ur", "urdu"}, {"uz", "uzbek"},
    {"vi", "vietnamese"}, {"yi", "yiddish"}, {"yo", "yoruba"}, {"yue", "cantonese"}, {"zh", "chinese"},
};
// clang-format on

constexpr int kEnglishOnlyVocabulary = 51864;

// Settings of transformers that would change the text.
void refuse_searches(const Config& generation) {
  for (const auto& [key, idle] : {std::pair("num_beams", 1.0F), std::pair("repetition_penalty", 1.0F),
                                  std::pair("no_repeat_ngram_size", 0.0F)})
    if (generation.get<float>(key, idle) != idle)
      generation.refuse(key, "is not supported for speech", ErrorKind::kUnsupported);
}

}  // namespace

std::string_view language_name(std::string_view code) {
  const auto* found = std::ranges::find(kLanguages, code, &Language::code);
  return found == std::end(kLanguages) ? "" : found->name;
}

SpeechVocabulary::SpeechVocabulary(const text::Tokenizer& tokenizer, const Config& generation, int size)
    : generation_(generation) {
  refuse_searches(generation);
  const auto find = [&](std::string_view name) {
    const auto token = tokenizer.find(formatted("<|{}|>", name));
    return token && *token + 1 < size ? token : std::nullopt;
  };
  const auto get = [&](std::string_view name) {
    if (const auto token = find(name)) return *token;
    fail(ErrorKind::kBadFile, "the model's vocabulary has no <|{}|>", name);
  };
  start = get("startoftranscript"), end = get("endoftext"), previous = get("startofprev");
  transcribe_ = get("transcribe"), translate_ = get("translate");
  first_time = get("notimestamps") + 1, no_speech = first_time - 2;
  if (end >= first_time) fail(ErrorKind::kBadFile, "the model's vocabulary is not in Whisper's order");
  if (generation.get<bool>("is_multilingual", size > kEnglishOnlyVocabulary))
    for (const Language& language : kLanguages)
      if (const auto token = find(language.code)) languages_.emplace(language.code, *token);

  rules_ = {
      .end_of_text = end,
      .first_time = first_time,
      .opening_times = std::clamp(generation.get<int>("max_initial_timestamp_index", size), 0, size) + 1,
      .allowed = std::vector(ceil_div(size, 32), ~0U)};
  Tokens suppressed = generation.get<Tokens>("suppress_tokens", {});
  suppressed.push_back(first_time - 1);
  for (const int32_t token : suppressed)
    if (token >= 0 && token < size) rules_.allowed[token / 32] &= ~(1U << token % 32);
}

std::string SpeechVocabulary::spoken(const std::optional<std::string>& given) const {
  std::string name = lower_case(given.value_or(generation_.get<std::string>("language", "")));
  if (name.empty() || name == "auto") return languages_.empty() ? "en" : "";
  if (name.starts_with("<|") && name.ends_with("|>")) name = name.substr(2, name.size() - 4);
  if (const auto* named = std::ranges::find(kLanguages, name, &Language::name); named != std::end(kLanguages))
    name = named->code;
  if (languages_.empty() ? name == "en" : languages_.contains(name)) return name;
  fail(ErrorKind::kInvalidArgument, "the language '{:.40}' is not one of this model's: {}", name,
       languages_.empty() ? "en" : join(std::views::keys(languages_), ", "));
}

engine::Dictation SpeechVocabulary::dictation(const std::string& language,
                                              std::optional<bool> translates) const {
  engine::Dictation rules = rules_;
  if (languages_.empty()) {
    if (translates == true) fail(ErrorKind::kInvalidArgument, "an English-only model cannot translate");
    return rules;
  }
  const bool usually = generation_.get<std::string>("task", "") == "translate";
  rules.lead = {{}, {translates.value_or(usually) ? translate_ : transcribe_}};
  for (const auto& [code, token] : languages_)
    if (language.empty() || code == language) rules.lead.front().push_back(token);
  return rules;
}

std::string SpeechVocabulary::language_of(int32_t token) const {
  return std::ranges::find_if(languages_, [&](const auto& it) { return it.second == token; })->first;
}

}  // namespace plancha
