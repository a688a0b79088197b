// Reads what a model's files say of its images.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "media/image_processor.h"

namespace plancha::media {
namespace {

constexpr int kLongestResizedSide = 8192, kMostResizedPixels = 1 << 26;

int image_setting(const Config& config, std::string_view key, int fallback, int most = kLongestResizedSide) {
  const int value = config.get<int>(key, fallback);
  if (value < 1 || value > most) config.refuse(key, formatted("must be from 1 to {}, not {}", most, value));
  return value;
}

void require_setting(bool holds, const Config& settings, std::string_view key) {
  if (!holds) settings.refuse(key, "is not supported, or does not suit the model", ErrorKind::kUnsupported);
}

// Old files give a size as one number, which is the shortest side's.
ImageSize stated_size(const Config& settings, std::string_view key, ImageSize fallback) {
  const auto size = settings.find(key);
  if (!size) return fallback;
  if (!size->is_object()) return {image_setting(settings, key, 0)};
  require_setting(!size->has("longest_edge"), settings, key);
  if (size->has("shortest_edge")) return {image_setting(*size, "shortest_edge", 0)};
  return {image_setting(*size, "width", 0), image_setting(*size, "height", 0)};
}

std::vector<float> per_channel(const Config& settings, std::string_view key, std::vector<float> fallback) {
  auto values = settings.get<std::vector<float>>(key, std::move(fallback));
  if (values.size() == 1) values.assign(3, float(values[0]));
  if (values.size() != 3) settings.refuse(key, "must have a number for each of three channels");
  return values;
}

}  // namespace

std::optional<Config> read_image_processor(const Checkpoint& checkpoint) {
  if (const auto whole = checkpoint.read_config("processor_config.json");
      whole && whole->has("image_processor"))
    return whole->get("image_processor");
  return checkpoint.read_config("preprocessor_config.json");
}

// What these files leave out is as the families' publishers have it.
Config image_processor_of_mmproj(const Config& metadata) {
  const auto type = metadata.get<std::string>("clip.vision.projector_type",
                                              metadata.get<std::string>("clip.projector_type", ""));
  const auto number = [&](std::string_view key, int fallback) {
    return metadata.get<int>(formatted("clip.vision.{}", key), fallback);
  };
  nlohmann::json settings = nlohmann::json::object();
  for (const char* key : {"image_mean", "image_std"})
    if (const auto values = metadata.find<std::vector<float>>(formatted("clip.vision.{}", key)))
      settings[key] = *values;
  if (type.starts_with("qwen")) {
    const bool third = type.starts_with("qwen3");
    settings["min_pixels"] = number("image_min_pixels", third ? 65536 : 3136);
    settings["max_pixels"] = number("image_max_pixels", third ? 16777216 : 12845056);
  } else if (type == "pixtral") {
    settings["size"]["longest_edge"] = number("image_size", 1540);
  } else if (type == "idefics3") {
    settings["size"]["longest_edge"] = number("preproc_image_size", 4 * number("image_size", 512));
  }
  return {std::move(settings), metadata.file()};
}

// Patches and their merging are the tower's, so they come from its config.
void ImageProcessor::read_geometry(const Config& model, const Config& settings) {
  constexpr int kLargestPatch = 256, kLargestMerge = 64;
  const auto type = model.get<std::string>("model_type");
  const auto tower = model.get<Config>("vision_config", {}), size = settings.get<Config>("size", {});
  const auto read_patch = [&](int fallback) {
    patch_ = image_setting(tower, "patch_size", fallback, kLargestPatch);
  };
  const auto merge = [&](const Config& config, std::string_view key, int fallback) {
    cell_ = patch_ * image_setting(config, key, fallback, kLargestMerge);
  };
  const auto same = [&](std::string_view key, int value) {
    require_setting(settings.get<int>(key, value) == value, settings, key);
  };
  if (type.starts_with("qwen")) {
    kind_ = Kind::kQwen;
    read_patch(type.starts_with("qwen2") ? 14 : 16);
    merge(tower, "spatial_merge_size", 2);
    same("patch_size", patch_);
    same("merge_size", cell_ / patch_);
    least_ = image_setting(settings, "min_pixels", size.get<int>("shortest_edge", 3136), kMostResizedPixels);
    most_ = image_setting(settings, "max_pixels", size.get<int>("longest_edge", 1003520), kMostResizedPixels);
  } else if (type.starts_with("gemma4")) {
    kind_ = Kind::kGemma4;
    read_patch(16);
    merge(tower, "pooling_kernel_size", 3);
    same("patch_size", patch_);
    same("pooling_kernel_size", cell_ / patch_);
    most_ =
        image_setting(settings, "max_soft_tokens", 280, kMostResizedPixels / cell_ / cell_) * cell_ * cell_;
    if (type == "gemma4_unified") patch_ = cell_;
  } else if (type == "mistral3") {
    kind_ = Kind::kMistral;
    read_patch(16);
    merge(model, "spatial_merge_size", 2);
    require_setting(!size.has("height"), settings, "size");
    most_ = image_setting(size, "longest_edge", 1024);
  } else if (type == "idefics3" || type == "smolvlm") {
    kind_ = Kind::kTiles;
    read_patch(32);
    merge(model, "scale_factor", 2);
    side_ = image_setting(tower, "image_size", 224);
    require_setting(settings.get<Config>("max_image_size", {}).get<int>("longest_edge", side_) == side_,
                    settings, "max_image_size");
    require_setting(!size.has("height"), settings, "size");
    most_ = image_setting(size, "longest_edge", 1456, 4096);
    splits_ = settings.get<bool>("do_image_splitting", true);
  } else if (type == "gemma3" || type == "clip" || type == "siglip") {
    kind_ = type == "gemma3" ? Kind::kGemma3 : Kind::kFixed;
    read_patch(type == "clip" ? 32 : 16);
    side_ = image_setting(tower, "image_size", 224);
    cell_ = std::max(side_ / int(std::sqrt(image_setting(model, "mm_tokens_per_image", 256))), 1);
    const ImageSize square{side_, side_};
    uncropped_ = stated_size(settings, "size", type == "clip" ? ImageSize{side_} : square);
    const bool crops = settings.get<bool>("do_center_crop", type == "clip");
    const ImageSize kept = crops ? stated_size(settings, "crop_size", square) : uncropped_;
    require_setting(kept == square || (crops && kept == ImageSize{side_}), settings,
                    crops ? "crop_size" : "size");
    require_setting(uncropped_.width >= side_ && (uncropped_.height == 0 || uncropped_.height >= side_),
                    settings, "size");
  } else {
    model.refuse("model_type", formatted("'{:.60}' has no image processor", type), ErrorKind::kUnsupported);
  }
}

ImageProcessor::ImageProcessor(const Config& model, const Config& settings) {
  read_geometry(model, settings);
  require_setting(settings.get<bool>("do_resize", true), settings, "do_resize");
  for (const char* key : {"do_pan_and_scan", "use_square_size"})
    require_setting(!settings.get<bool>(key, false), settings, key);
  require_setting(uncropped_.width > 0 || !settings.get<bool>("do_center_crop", false), settings,
                  "do_center_crop");

  const int resample = settings.get<int>("resample", int(kind_ == Kind::kTiles    ? ResizeFilter::kLanczos
                                                         : kind_ == Kind::kGemma3 ? ResizeFilter::kBilinear
                                                                                  : ResizeFilter::kBicubic));
  require_setting(resample >= 1 && resample <= 3, settings, "resample");
  filter_ = ResizeFilter(resample);

  const bool as_clip =
      kind_ == Kind::kQwen || kind_ == Kind::kMistral || model.get<std::string>("model_type") == "clip";
  std::vector<float> mean(3, 0), deviation(3, 1);
  if (settings.get<bool>("do_normalize", kind_ != Kind::kGemma4)) {
    mean = per_channel(settings, "image_mean",
                       as_clip ? std::vector{0.48145466F, 0.4578275F, 0.40821073F} : std::vector{0.5F});
    deviation = per_channel(settings, "image_std",
                            as_clip ? std::vector{0.26862954F, 0.26130258F, 0.27577711F} : std::vector{0.5F});
  }
  if (std::ranges::min(deviation) <= 0) settings.refuse("image_std", "must be above 0");
  const double scale =
      settings.get<bool>("do_rescale", true) ? settings.get<double>("rescale_factor", 1.0 / 255) : 1;
  for (int channel = 0; channel < 3; ++channel)
    for (int byte = 0; byte < 256; ++byte)
      levels_[channel][byte] = float((byte * scale - mean[channel]) / deviation[channel]);
}

}  // namespace plancha::media
