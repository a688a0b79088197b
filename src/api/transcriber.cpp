#include <nlohmann/json.hpp>

#include "api/transcription.h"
#include "base/error.h"
#include "media/audio.h"

namespace plancha {
namespace {

// Each has a thread, which decodes it and waits for its windows. Word times come back to a window after its
// text is done, so with them fewer are open than the cache keeps.
constexpr size_t kOpenRecordings = 32, kOpenRecordingsForWords = 8;

void check_feature_settings(const Checkpoint& checkpoint) {
  constexpr std::string_view kFile = "preprocessor_config.json";
  if (!checkpoint.has_file(kFile)) return;
  const Config settings = *checkpoint.read_config(kFile);
  for (const auto& [key, value] :
       {std::pair("sampling_rate", media::kSpeechRate), std::pair("n_fft", media::kFrameSamples),
        std::pair("hop_length", media::kHopSamples), std::pair("dither", 0)})
    if (settings.get<float>(key, float(value)) != float(value))
      settings.refuse(key, formatted("is supported only as {}", value), ErrorKind::kUnsupported);
}

TextModel load_speech(const std::string& model, const LoadOptions& options) {
  if (!options.draft.empty()) fail(ErrorKind::kInvalidArgument, "a speech model cannot have a draft");
  Checkpoint checkpoint = open_model(model, options);
  check_feature_settings(checkpoint);
  // The plan depends on these, and a family reads only the config.
  if (checkpoint.generation && checkpoint.generation->has("alignment_heads")) {
    nlohmann::json settings = checkpoint.config.json();
    settings.emplace("alignment_heads", checkpoint.generation->json()["alignment_heads"]);
    checkpoint.config = {std::move(settings), checkpoint.config.file()};
  }
  return load_with_tokenizer(checkpoint, {.task = Task::kSpeechRecognition}, options);
}

/// Work that other threads leave for the caller's.
class Errands {
 public:
  void post(std::function<void()> errand) {
    const std::lock_guard lock(mutex_);
    errands_.push_back(std::move(errand));
    posted_.notify_one();
  }
  /// Waits up to a tenth of a second for some.
  void run() {
    std::unique_lock lock(mutex_);
    posted_.wait_for(lock, std::chrono::milliseconds(100), [&] { return !errands_.empty(); });
    const auto errands = std::exchange(errands_, {});
    lock.unlock();
    for (const auto& errand : errands) errand();
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<std::function<void()>> errands_;
};

}  // namespace

struct Transcriber::State : SpeechModel {
  using SpeechModel::SpeechModel;
};

Transcriber::Transcriber(const std::string& model, const LoadOptions& options)
    : state_(std::make_shared<const State>(load_speech(model, options))) {}

const Model& Transcriber::model() const { return state_->model; }

Tokenizer Transcriber::tokenizer() const { return Tokenizer(state_->tokenizer); }

Transcript Transcriber::transcribe(const Audio& audio, const TranscribeOptions& options) const {
  return std::move(transcribe(std::span(&audio, 1), options).front());
}

std::vector<Transcript> Transcriber::transcribe(std::span<const Audio> audios,
                                                const TranscribeOptions& options) const {
  const SpeechCall call(*state_, options);
  std::vector<Transcript> transcripts(audios.size());
  Errands errands;
  size_t finished = 0;
  Progress seconds{"transcribing"};

  const auto transcribe_one = [&](size_t index, const std::function<void()>& tick) {
    const auto on_window = [&](std::span<const Segment> found, double done, double total) {
      errands.post([&, index, done, total, segments = std::vector(found.begin(), found.end())] {
        seconds.done = int64_t(done), seconds.total = total > 0 ? int64_t(std::max(total, done)) : 0;
        for (const Segment& segment : segments)
          if (options.on_segment) options.on_segment(index, segment);
      });
    };
    std::exception_ptr failure;
    try {
      transcripts[index] = transcribe_recording(call, audios[index], on_window, tick);
    } catch (...) {
      failure = std::current_exception();
    }
    errands.post([&, index, failure] {
      ++finished;
      try {
        if (failure) std::rethrow_exception(failure);
      } catch (const Error& error) {
        if (!options.on_error) throw;
        return options.on_error(index, error);
      }
      if (options.on_transcript) options.on_transcript(index, transcripts[index]);
    });
  };

  std::atomic<size_t> next = 0;
  std::atomic<bool> stopped = false;
  const std::function<void()> tick = [&] {
    if (stopped) fail(ErrorKind::kCancelled, "the transcription was stopped");
  };
  std::vector<std::jthread> workers;
  try {
    while (workers.size() <
           std::min(audios.size(), options.word_timestamps ? kOpenRecordingsForWords : kOpenRecordings))
      workers.emplace_back([&] {
        for (size_t index = 0; !stopped && (index = next++) < audios.size();) transcribe_one(index, tick);
      });
    while (finished < audios.size()) {
      errands.run();
      if (options.progress)
        options.progress(
            audios.size() == 1 ? seconds : Progress{"transcribing", int64_t(finished), std::ssize(audios)});
    }
  } catch (...) {
    stopped = true;
    throw;
  }
  return transcripts;
}

Matrix Transcriber::features(const Audio& audio) const {
  std::vector<float> samples(state_->window_samples());
  samples.resize(media::AudioReader(audio).read(samples));
  return state_->mel(samples, state_->hearing.frames());
}

}  // namespace plancha
