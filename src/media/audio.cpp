#include "media/audio.h"

#include <sndfile.h>
#include <soxr.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/os.h"
#include "base/process.h"

namespace plancha::media {

/// Gives one channel at the recording's own rate.
class AudioReader::Decoder {
 public:
  virtual ~Decoder() = default;
  /// Returns 0 at the end.
  virtual size_t read(std::span<float> samples) = 0;

  int rate = kSpeechRate;
  int64_t stated_count = 0;
};

namespace {

constexpr int kLeastAudioRate = 1000, kMostAudioRate = 768000;
constexpr size_t kDecodedAtOnce = 1 << 14;
// Floats may be scaled as 32-bit integers are. Past this, a frame's power would overflow.
constexpr float kLoudestSample = 1e10F;

class SampleDecoder : public AudioReader::Decoder {
 public:
  explicit SampleDecoder(const AudioSamples& given) : rest_(given.values) {
    rate = given.sampling_rate;
    stated_count = std::ssize(rest_);
  }
  size_t read(std::span<float> samples) override {
    const size_t count = std::min(samples.size(), rest_.size());
    std::ranges::copy(rest_.first(count), samples.begin());
    rest_ = rest_.subspan(count);
    return count;
  }

 private:
  std::span<const float> rest_;
};

// libsndfile, on a file or on bytes alike.
class SoundDecoder : public AudioReader::Decoder {
 public:
  SoundDecoder(const Audio& audio, std::string name) : name_(std::move(name)) {
    if (const auto* given = std::get_if<AudioBytes>(&audio)) {
      bytes_ = given->bytes;
    } else {
      file_.emplace(name_);
    }
    if (size() == 0) fail(ErrorKind::kBadFile, "{} is empty", name_);
  }

  /// False for a format that it does not know.
  bool open() {
    // For any other start, libsndfile would look for a resource fork among the working folder's files.
    const std::string start = first_bytes();
    constexpr std::string_view kStarts[] = {"RIFF", "RIFX", "RF64", "riff", "FORM",
                                            "fLaC", "OggS", "caff", ".snd", "NIST"};
    mp3_ = start.starts_with("ID3") || (uint8_t(start[0]) == 0xff && (start[1] & 0xe6) == 0xe2);
    if (!mp3_ && std::ranges::none_of(kStarts, [&](std::string_view it) { return start.starts_with(it); }))
      return false;
    SF_VIRTUAL_IO calls{
        .get_filelen = [](void* self) { return of(self).size(); },
        .seek = [](sf_count_t offset, int whence, void* self) { return of(self).seek(offset, whence); },
        .read = [](void* to, sf_count_t count, void* self) { return of(self).read_bytes(to, count); },
        .tell = [](void* self) { return of(self).seek(0, SEEK_CUR); }};
    static std::mutex opening;  // the cause of a failure is kept in a global
    const std::lock_guard lock(opening);
    sound_.reset();
    info_ = {};
    sound_.reset(sf_open_virtual(&calls, SFM_READ, &info_, this));
    if (failure_) std::rethrow_exception(failure_);
    if (!sound_) return problem = sf_strerror(nullptr), false;
    rate = info_.samplerate;
    stated_count = info_.frames == SF_COUNT_MAX ? 0 : info_.frames;
    return true;
  }

  size_t read(std::span<float> samples) override {
    size_t count = 0;
    while (sound_ && (count = read_sound(samples)) == 0)
      if (!mp3_ || !open_next_mp3()) sound_.reset();
    return count;
  }

  std::string problem = "it is not WAV, FLAC, MP3 or Ogg";

 private:
  size_t read_sound(std::span<float> samples) {
    const size_t channels = info_.channels, most = std::max<size_t>(samples.size() / channels, 1);
    interleaved_.resize(most * channels);
    const auto count = size_t(sf_readf_float(sound_.get(), interleaved_.data(), sf_count_t(most)));
    if (failure_) std::rethrow_exception(failure_);
    if (sf_error(sound_.get()) != SF_ERR_NO_ERROR)
      fail(ErrorKind::kBadFile, "{} is damaged: {}", name_, sf_strerror(sound_.get()));
    for (size_t i = 0; i < count; ++i) {
      const float* first = &interleaved_[i * channels];
      samples[i] = std::accumulate(first, first + channels, 0.0F) / float(channels);
    }
    return count;
  }

  static SoundDecoder& of(void* self) { return *static_cast<SoundDecoder*>(self); }
  sf_count_t size() const { return (file_ ? file_->size() : std::ssize(bytes_)) - start_; }

  std::string first_bytes() {
    std::string bytes(4, '\0');
    read_bytes(bytes.data(), std::ssize(bytes));
    place_ = 0;
    return bytes;
  }

  // MP3 files are often joined end to end, and libsndfile stops where the first says that it ends.
  bool open_next_mp3() {
    constexpr int kLastTagBytes = 128;
    const int earlier_rate = rate;
    start_ += std::max<sf_count_t>(std::exchange(place_, 0), 1);
    if (first_bytes().starts_with("TAG")) start_ += kLastTagBytes;
    if (!open()) return false;
    if (rate != earlier_rate) fail(ErrorKind::kBadFile, "{} changes its sampling rate midway", name_);
    return true;
  }

  sf_count_t seek(sf_count_t offset, int whence) {
    // Told an MP3's size, libsndfile would estimate its length from the first frame, and stop there.
    if (mp3_ && whence == SEEK_END) return -1;
    const sf_count_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? place_ : size();
    return offset < -base || offset > SF_COUNT_MAX - base ? -1 : place_ = base + offset;
  }

  sf_count_t read_bytes(void* to, sf_count_t count) try {
    count = std::min(count, size() - place_);
    if (count <= 0) return 0;
    if (file_) file_->read(start_ + place_, {static_cast<std::byte*>(to), size_t(count)});
    if (!file_) bytes_.copy(static_cast<char*>(to), count, start_ + place_);
    place_ += count;
    return count;
  } catch (const Error&) {  // which must not pass through C
    failure_ = std::current_exception();
    return 0;
  }

  std::string name_;
  std::optional<InputFile> file_;
  std::string_view bytes_;
  sf_count_t start_ = 0, place_ = 0;  // the second counts from the first
  bool mp3_ = false;
  std::exception_ptr failure_;
  SF_INFO info_{};
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> sound_{nullptr, sf_close};
  std::vector<float> interleaved_;
};

// Only containers that hold their own sound: a playlist would have ffmpeg open what it names. Bytes come
// through a pipe, which it caches in order to seek, and then it has no protocol for files at all.
std::vector<std::string> ffmpeg_command(const Audio& audio) {
  const auto* file = std::get_if<AudioFile>(&audio);
  std::vector<std::string> words = {
      "ffmpeg",
      "-nostdin",
      "-loglevel",
      "error",
      "-format_whitelist",
      "aac,ac3,aiff,amr,ape,asf,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv",
      "-protocol_whitelist",
      file ? "file" : "cache,pipe"};
  if (!file) words.insert(words.end(), {"-read_ahead_limit", "-1"});
  words.insert(words.end(), {"-vn", "-i", file ? "file:" + file->path : "cache:pipe:0", "-ac", "1", "-ar",
                             std::to_string(kSpeechRate), "-f", "f32le", "pipe:1"});
  return words;
}

class FfmpegDecoder : public AudioReader::Decoder {
 public:
  FfmpegDecoder(const Audio& audio, std::string name)
      : name_(std::move(name)),
        ffmpeg_(ffmpeg_command(audio),
                std::holds_alternative<AudioBytes>(audio) ? std::get<AudioBytes>(audio).bytes : "") {}

  size_t read(std::span<float> samples) override {
    const size_t count = ffmpeg_.read(std::as_writable_bytes(samples)) / sizeof(float);
    if (count > 0 || ffmpeg_.wait()) return count;
    std::string cause = ffmpeg_.errors();
    cause.resize(std::min(cause.find('\n'), cause.size()));
    if (cause.starts_with('[')) cause.erase(0, cause.find("] ") + 2);  // a part's name and address
    fail(ErrorKind::kBadFile, "{} is not audio that can be read; ffmpeg says: {:.200}", name_, cause);
  }

 private:
  std::string name_;
  Process ffmpeg_;
};

std::unique_ptr<AudioReader::Decoder> open_decoder(const Audio& audio, const std::string& name) {
  if (const auto* samples = std::get_if<AudioSamples>(&audio))
    return std::make_unique<SampleDecoder>(*samples);
  auto sound = std::make_unique<SoundDecoder>(audio, name);
  if (sound->open()) return sound;
  try {
    return std::make_unique<FfmpegDecoder>(audio, name);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    fail(ErrorKind::kBadFile, "{} cannot be read without an ffmpeg on PATH: {}", name, sound->problem);
  }
}

std::string audio_name(const Audio& audio) {
  if (const auto* file = std::get_if<AudioFile>(&audio)) return file->path;
  return std::holds_alternative<AudioBytes>(audio) ? std::get<AudioBytes>(audio).name : "the audio";
}

void check_duration(std::string_view name, double seconds) {
  if (seconds > kMostAudioHours * 3600)
    fail(ErrorKind::kBadFile, "{} is longer than the limit of {} hours", name, kMostAudioHours);
}

}  // namespace

AudioReader::AudioReader(const Audio& audio)
    : name_(audio_name(audio)), decoder_(open_decoder(audio, name_)), decoded_(kDecodedAtOnce) {
  const int rate = decoder_->rate;
  if (rate < kLeastAudioRate || rate > kMostAudioRate)
    fail(ErrorKind::kBadFile, "{} has {} samples a second, and must have from {} to {}", name_, rate,
         kLeastAudioRate, kMostAudioRate);
  check_duration(name_, stated_seconds());
  if (rate == kSpeechRate) return;
  static std::mutex creating;  // soxr fills global tables
  const std::lock_guard lock(creating);
  soxr_error_t error = nullptr;
  resampler_.reset(soxr_create(rate, kSpeechRate, 1, &error, nullptr, nullptr, nullptr), soxr_delete);
  if (error) fail(ErrorKind::kOutOfMemory, "cannot resample {}: {}", name_, error);
}

AudioReader::~AudioReader() = default;

double AudioReader::stated_seconds() const { return double(decoder_->stated_count) / decoder_->rate; }

bool AudioReader::decode_more() {
  if (!ended_) unused_ = std::span(decoded_).first(decoder_->read(decoded_));
  if (!std::ranges::all_of(unused_, [](float sample) { return std::abs(sample) < kLoudestSample; }))
    fail(ErrorKind::kBadFile, "{} has a sample that is not finite, or is far too large", name_);
  count_ += std::ssize(unused_);
  check_duration(name_, double(count_) / decoder_->rate);
  return !(ended_ = unused_.empty());
}

size_t AudioReader::read(std::span<float> samples) {
  size_t filled = 0;
  while (filled < samples.size()) {
    const bool more = !unused_.empty() || decode_more();
    const std::span<float> room = samples.subspan(filled);
    size_t used = std::min(unused_.size(), room.size()), made = used;
    if (!resampler_) {
      std::ranges::copy(unused_.first(used), room.begin());
    } else if (const soxr_error_t error =  // with no input, it gives what it has held back
               soxr_process(static_cast<soxr_t>(resampler_.get()), more ? unused_.data() : nullptr,
                            unused_.size(), &used, room.data(), room.size(), &made)) {
      fail(ErrorKind::kOutOfMemory, "cannot resample {}: {}", name_, error);
    }
    unused_ = unused_.subspan(used);
    filled += made;
    if (!more && made == 0) break;
  }
  return filled;
}

float compression_ratio(std::string_view text) {
  std::vector<Bytef> packed(compressBound(text.size()));
  uLongf size = packed.size();
  if (compress(packed.data(), &size, reinterpret_cast<const Bytef*>(text.data()), text.size()) != Z_OK)
    throw std::bad_alloc();
  return float(text.size()) / float(size);
}

}  // namespace plancha::media
