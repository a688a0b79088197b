#pragma once

#include "api/loading.h"
#include "api/speech_vocabulary.h"
#include "media/mel.h"

namespace plancha {

struct SpeechModel : TextModel {
  explicit SpeechModel(TextModel loaded);

  engine::Engine& engine;
  const models::Hearing& hearing;
  SpeechVocabulary vocabulary;
  media::MelFeatures mel;
  int filter_width;  // for word times

  size_t window_samples() const { return size_t(hearing.frames()) * media::kHopSamples; }
};

/// What one call's recordings have in common. Making it checks the options.
struct SpeechCall {
  SpeechCall(const SpeechModel& model, const TranscribeOptions& options);

  const SpeechModel& model;
  const TranscribeOptions& options;
  std::string language;  // empty to detect it
  Tokens start;          // of the decoder: any prompt, then the start token
  engine::Ticket share;  // which all the call's jobs join
};

/// Hears of each window's segments, and how many of how many seconds are done; the second is 0 if unknown.
using WindowCallback = std::function<void(std::span<const Segment>, double done, double total)>;

/// Goes through a recording, each window starting where the one before leaves off. `tick` throws to stop it.
Transcript transcribe_recording(const SpeechCall& call, const Audio& audio, const WindowCallback& on_window,
                                const std::function<void()>& tick);

/// With no white space at either end.
std::string_view trimmed_text(std::string_view text);

}  // namespace plancha
