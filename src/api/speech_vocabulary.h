#pragma once

#include "engine/dictation.h"
#include "plancha/speech.h"
#include "text/tokenizer.h"

namespace plancha {

/// What Whisper's special tokens mean, from a model's tokenizer and generation_config.json.
class SpeechVocabulary {
 public:
  SpeechVocabulary(const text::Tokenizer& tokenizer, const Config& generation, int size);

  /// The code of the language that the caller or the model's files name, or else empty.
  std::string spoken(const std::optional<std::string>& given) const;
  /// With an empty language, the model chooses one.
  engine::Dictation dictation(const std::string& language, std::optional<bool> translates) const;
  std::string language_of(int32_t token) const;

  int32_t start, end, previous;  // of a transcript, and before a prompt
  int32_t no_speech, first_time;

 private:
  int32_t transcribe_, translate_;
  std::map<std::string, int32_t, std::less<>> languages_;  // none, if the model knows only English
  Config generation_;
  engine::Dictation rules_;
};

}  // namespace plancha
