#include "api/tower_loading.h"

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/gguf.h"
#include "media/image_processor.h"
#include "models/tower.h"

namespace plancha {

void ImageSettings::load_tower(models::Network& network, const Checkpoint& checkpoint,
                               const LoadOptions& options) {
  const bool is_named = !options.mmproj.empty() && options.mmproj != "none";
  try {
    if (is_named && !checkpoint.folder.empty())
      fail(ErrorKind::kInvalidArgument, "an mmproj file goes with a GGUF model, and {} is not one",
           checkpoint.name);
    if (options.mmproj == "none" || network.task != Task::kCausalLM)
      fail(ErrorKind::kInvalidArgument, "{} was loaded for text alone", checkpoint.name);
    const Checkpoint vision = models::vision_model(checkpoint);
    auto settings = checkpoint.projector.empty()
                        ? media::read_image_processor(checkpoint)
                        : media::image_processor_of_mmproj(read_gguf(checkpoint.projector).metadata);
    if (!settings) fail(ErrorKind::kNotFound, "{} has no preprocessor_config.json", checkpoint.name);
    models::add_tower(network, vision);
    vision_config = vision.config;
    image_processor = std::move(settings);
    if (!checkpoint.projector.empty()) log_debug("the vision tower is {}", checkpoint.projector.string());
  } catch (const Error& error) {
    if (is_named) throw;
    no_images = error.what();
  }
}

}  // namespace plancha
