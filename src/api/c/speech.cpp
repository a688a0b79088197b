#include "api/c/model.h"
#include "api/c/options.h"
#include "api/c/results.h"

using namespace plancha;
using namespace plancha::c;

namespace {

Audio read_audio(const plancha_audio& audio) {
  if (audio.path) return AudioFile{audio.path};
  if (audio.bytes) return AudioBytes{{static_cast<const char*>(audio.bytes), audio.count}};
  return AudioSamples{list(audio.samples, audio.count, "samples"), audio.sampling_rate};
}

}  // namespace

plancha_status plancha_transcribe(const plancha_model* model, const plancha_audio* audios, size_t count,
                                  const char* options, plancha_callback callback, void* user,
                                  plancha_result** result) {
  return hand_out(result, [&] {
    std::vector<Audio> recordings;
    for (const plancha_audio& audio : list(audios, count, "audios")) recordings.push_back(read_audio(audio));
    const Listener listener{callback, user};
    TranscribeOptions settings = read_transcribe_options(options);
    settings.progress = listener.progress();
    settings.on_segment = [&](size_t index, const Segment& segment) {
      listener.tell({.kind = PLANCHA_EVENT_TEXT, .text = segment.text.c_str(), .index = index});
    };
    return to_result(front<Transcriber>(model).transcribe(recordings, settings));
  });
}

plancha_status plancha_audio_features(const plancha_model* model, const plancha_audio* audio,
                                      plancha_result** result) {
  return hand_out(result, [&] {
    return to_result(front<Transcriber>(model).features(read_audio(*required(audio, "audio"))));
  });
}
