// The decoders of Qwen2.5-VL and Qwen3-VL. For text they are Qwen2 and Qwen3.
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

Family with_image_axes(Family family, std::string_view architecture, std::string_view model_class,
                       const std::vector<int>& sections) {
  GgufForm& form = family.gguf;
  form.architecture = architecture;
  form.model_class = model_class;
  form.read = [read = form.read](GgufImport& file) {
    read(file);
    read_rope_sections(file);
    if (const int layers = file.get<int>("n_deepstack_layers", 0); layers > 0)
      file.config["n_deepstack_layers"] = layers;
  };
  form.write = [=, write = form.write](GgufExport& file) {
    write(file);
    write_rope_sections(file, sections);
    if (!architecture.starts_with("qwen3")) return;
    const auto taps = file.checkpoint.config.get<Config>("vision_config", {})
                          .get<std::vector<int>>("deepstack_visual_indexes", {});
    file.setting("n_deepstack_layers") = file.config.get<int>("n_deepstack_layers", int(taps.size()));
  };
  return family;
}

}  // namespace

Family qwen2_5_vl() {
  Family family = with_image_axes(qwen2(), "qwen2vl", "Qwen2_5_VLForConditionalGeneration", {16, 24, 24});
  family.model_types = {"qwen2_5_vl_text"};
  family.wrapper = "qwen2_5_vl";
  family.defaults =
      R"({"max_position_embeddings": 32768, "sliding_window": 4096, "rope_theta": 1e6, "rms_norm_eps": 1e-5})";
  return family;
}

Family qwen3_vl() {
  Family family = with_image_axes(qwen3(), "qwen3vl", "Qwen3VLForConditionalGeneration", {24, 20, 20});
  family.model_types = {"qwen3_vl_text"};
  family.wrapper = "qwen3_vl";
  family.defaults = R"({"max_position_embeddings": 128000, "head_dim": 128, "rope_theta": 5e5})";
  return family;
}

}  // namespace plancha::models
