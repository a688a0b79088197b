#include "engine/frames.h"

#include "base/error.h"

namespace plancha::engine {

using models::Hearing;

Job hearing_job(const Hearing& hearing, Matrix frames) {
  if (frames.rows != hearing.frames() || frames.columns != hearing.bands ||
      std::ssize(frames.values) != frames.rows * frames.columns)
    fail(ErrorKind::kInvalidArgument, "this model takes sound, as embeddings of {} frames by {} bands",
         hearing.frames(), hearing.bands);
  Job job{.source = Tokens(hearing.rows, 1)};
  job.source.front() = 0;
  job.cache_salt = std::to_string(job.lineage);
  job.speculate = false;
  job.frames = std::make_shared<const Matrix>(std::move(frames));
  return job;
}

void lay_out_frames(Batch& batch, const Step& step, const Hearing& hearing) {
  const int64_t bands = hearing.bands;
  std::vector<float>& input = batch.inputs.emplace_back();
  input.reserve(batch.rows() * bands * Hearing::kRowFrames);
  for (const Slice& slice : step.slices) {
    const float* frames = slice.sequence->job.frames->values.data();
    for (int row = 0; row < hearing.rows; ++row) {
      const int first = row * Hearing::kFramesPerRow - Hearing::kRowFrames / 2,
                end = first + Hearing::kRowFrames;
      const int from = std::max(first, 0), to = std::min(end, hearing.frames());
      input.insert(input.end(), (from - first) * bands, 0);
      input.insert(input.end(), frames + from * bands, frames + to * bands);
      input.insert(input.end(), (end - to) * bands, 0);
    }
  }
}

}  // namespace plancha::engine
