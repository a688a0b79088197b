#include "api/dual_encoder.h"

#include <algorithm>
#include <numeric>

#include "api/batching.h"
#include "media/image_file.h"
#include "text/tokenizer.h"

namespace plancha {

DualEncoder::DualEncoder(Checkpoint checkpoint, LoadOptions options, const TextModel& texts)
    : checkpoint_(std::move(checkpoint)), options_(std::move(options)) {
  options_.progress = nullptr;
  options_.context = 0;
  const auto settings = checkpoint_.config.get<Config>("text_config", {});
  if (texts.model.info().model_type == "clip") {
    last_token_ = settings.get<int>("eos_token_id", 49407);
    return;
  }
  padded_length_ = texts.model.loaded()->engine->network().position_rows;
  const auto& names = texts.tokenizer->special_tokens();
  const auto pad = names.contains("pad_token") ? texts.tokenizer->find(names.at("pad_token")) : std::nullopt;
  last_token_ = pad.value_or(settings.get<int>("pad_token_id", 1));
}

// Tokens after CLIP's end cannot change it, as they are read in order.
void DualEncoder::end_text(Tokens& tokens) const {
  constexpr int32_t kWrongEnd = 2;  // the first configs say this, and mean the highest id
  if (tokens.empty()) return;
  if (padded_length_ > 0) return tokens.resize(std::max(tokens.size(), padded_length_), last_token_);
  const auto end =
      last_token_ == kWrongEnd ? std::ranges::max_element(tokens) : std::ranges::find(tokens, last_token_);
  if (end == tokens.end())
    fail(ErrorKind::kInvalidArgument, "a text lacks token {}, at which this model is read", last_token_);
  tokens.erase(end + 1, tokens.end());
}

DualEncoder::Vision DualEncoder::load_vision() const {
  const std::optional<Config> settings = media::read_image_processor(checkpoint_);
  if (!settings)
    fail(ErrorKind::kUnsupported, "{} cannot read images: it has no preprocessor_config.json",
         checkpoint_.name);
  return {media::ImageProcessor(checkpoint_.config, *settings),
          std::make_unique<LoadedModel>(
              checkpoint_, models::BuildOptions{.task = Task::kFeatureExtraction, .image_encoder = true},
              options_)};
}

Encoded DualEncoder::encode(std::span<const Image> images, const ProgressCallback& progress) const {
  const auto name = [](size_t index) { return formatted("image {}", index); };
  std::vector<media::ImageSize> sizes;
  for (const Image& image : images)
    sizes.push_back(media::naming_errors(name(sizes.size()), [&] { return media::image_size(image); }));
  const Vision& vision = vision_.get([&] { return load_vision(); });
  engine::Engine& engine = *vision.model->engine;
  Tokens rows(engine.network().context);
  std::iota(rows.begin(), rows.end(), 0);

  const auto make_job = [&](size_t index) {
    const auto prepared = std::make_shared<const media::PreparedImage>(media::naming_errors(
        name(index), [&] { return vision.processor.prepare(images[index], sizes[index]); }));
    engine::Job job = engine::reading_job(engine, {rows});
    job.readout = {.values = {*engine.network().encoder->head}, .pooled = Output{}};
    job.write_source = [prepared](std::span<float> values) {
      const int side = prepared->patch_rows(0), width = 3 * prepared->patch * prepared->patch;
      float* to = values.last(size_t(side) * side * width).data();
      for (int patch = 0; patch < side * side; ++patch, to += width)
        prepared->write_patch(0, patch / side, patch % side, to);
    };
    return job;
  };
  return read_rows(engine, images.size(), make_job, progress, kImageSlices);
}

}  // namespace plancha
