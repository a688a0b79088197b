#include "api/c/boundary.h"
#include "api/c/options.h"
#include "api/c/results.h"

using namespace plancha;
using namespace plancha::c;

plancha_status plancha_pull(const char* name, int pytorch, plancha_callback callback, void* user,
                            plancha_result** result) {
  return hand_out(result, [&] {
    const PullOptions options{pytorch != 0, Listener{callback, user}.progress()};
    return plancha_result{.texts = {pull(required(name, "name"), options)}};
  });
}

plancha_status plancha_cached_models(plancha_result** result) {
  return hand_out(result, [] { return to_result(cached_models()); });
}

plancha_status plancha_remove_model(const char* name, int dry_run, plancha_result** result) {
  return hand_out(result, [&] { return to_result(remove_model(required(name, "name"), dry_run != 0)); });
}

plancha_status plancha_export(const char* name, const char* output, const char* options,
                              const plancha_array* weights, size_t count, plancha_callback callback,
                              void* user) {
  return guard([&] {
    const std::vector<Array> arrays = read_arrays(weights, count);
    ExportOptions settings = read_export_options(options);
    settings.weights = arrays;
    settings.progress = Listener{callback, user}.progress();
    export_model(required(name, "name"), required(output, "output"), settings);
  });
}

plancha_status plancha_read_weights(const char* path, plancha_callback callback, void* user) {
  return guard([&] {
    read_weights(required(path, "path"), [&](const Array& array) {
      const plancha_array weight{array.name.c_str(), array.dtype.c_str(), array.shape.data(),
                                 array.shape.size(), array.data.data(),   array.data.size()};
      Listener{callback, user}.tell({.kind = PLANCHA_EVENT_WEIGHT, .weight = &weight});
    });
  });
}

plancha_status plancha_write_weights(const char* path, const plancha_array* weights, size_t count) {
  return guard([&] { write_weights(required(path, "path"), read_arrays(weights, count)); });
}

plancha_status plancha_to_grilly_config(const char* config, plancha_result** result) {
  return hand_out(result, [&] { return to_grilly_config(required(config, "config")); });
}

plancha_status plancha_from_grilly_config(const char* grilly_config, plancha_result** result) {
  return hand_out(result, [&] { return from_grilly_config(required(grilly_config, "grilly_config")); });
}

plancha_status plancha_grilly_layers(const char* grilly_config, plancha_result** result) {
  return hand_out(result, [&] { return grilly_layers(required(grilly_config, "grilly_config")); });
}
