#include "api/loading.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "api/adapters.h"
#include "api/arrays.h"
#include "backends/footprint.h"
#include "backends/held.h"
#include "backends/placement.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/folder.h"
#include "checkpoint/outline.h"
#include "checkpoint/scheme.h"
#include "models/files.h"
#include "options/table.h"
#include "plan/custom.h"

namespace plancha {
namespace {

std::optional<Recipe> recipe_of(const LoadOptions& options) {
  return options.quantize.empty() ? std::nullopt : std::optional<Recipe>(options.quantize);
}

std::optional<Custom> named_op(const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(custom_op(find_kernel(name)));
}

Config overrides_of(const LoadOptions& options) {
  const Config keys = options.config_overrides.empty()
                          ? Config()
                          : Config::parse(options.config_overrides, "config_overrides");
  if (!keys.is_object()) fail(ErrorKind::kInvalidArgument, "config_overrides must be a JSON object");
  return keys;
}

models::Network build(const Checkpoint& checkpoint, models::BuildOptions build, const LoadOptions& options) {
  build.recipe = recipe_of(options);
  build.prediction = options.mtp && options.draft.empty();
  build.activation = named_op(options.activation);
  build.logits_processor = named_op(options.logits_processor);
  models::Network network = models::build_network(checkpoint, build);
  if (options.context > network.context && network.position_rows > 0)
    fail(ErrorKind::kInvalidArgument, "a context of {} tokens is more than the {} that {} has positions for",
         options.context, network.context, checkpoint.name);
  if (options.context > 0) network.context = options.context;
  for (CacheLayer& layer : network.program.cache_layers) layer.eight_bit = options.cache_type == "q8";
  return network;
}

std::optional<models::Network> build_draft(const models::Network& target, const LoadOptions& options,
                                           const std::filesystem::path& outline = {}) {
  if (options.draft.empty()) return std::nullopt;
  // Tables are padded to different sizes, but by less than this.
  constexpr int kPadding = 512;
  if (!target.generates()) fail(ErrorKind::kInvalidArgument, "only a model that generates can have a draft");
  LoadOptions unchanged = options;
  unchanged.subfolder = unchanged.config_overrides = "";
  unchanged.mmproj = "none";
  const Checkpoint checkpoint = open_model(options.draft, unchanged, outline);
  models::Network draft =
      build(checkpoint, {.task = target.task},
            {.quantize = options.quantize, .cache_type = options.cache_type, .mtp = false});
  unchanged.lora.clear();
  load_adapters(draft, checkpoint, unchanged);
  if (std::abs(draft.vocab_size - target.vocab_size) > kPadding)
    fail(ErrorKind::kInvalidArgument,
         "the draft {} has a vocabulary of {} tokens, but the model has one of {}", options.draft,
         draft.vocab_size, target.vocab_size);
  return draft;
}

Precision precision_of(const Checkpoint& checkpoint, const Program& program, const LoadOptions& options) {
  std::vector<int64_t> bytes(formats().size());
  for (const Tensor& weight : program.weights) bytes[int(weight.format)] += weight.bytes();
  // Quantised weights that fit no layout are read as F32, but are not stored so.
  const bool stored = options.dtype == "stored" && options.cache_type == "auto" &&
                      bytes[int(Format::kF32)] == std::ranges::max(bytes) && !find_scheme(checkpoint.config);
  return stored || options.dtype == "float32" ? Precision::kFloat32 : Precision::kAuto;
}

void count_weights(ModelInfo& model, const models::Network& network, Precision precision) {
  std::map<std::string, int64_t> formats;
  for (const Tensor& weight : network.program.weights) {
    const auto [format, bytes] = held(weight, precision);
    model.parameters += weight.rows() * weight.columns();
    model.weight_bytes += bytes;
    formats[std::string(info(format).name)] += bytes;
  }
  // A prediction layer may hold a copy of the head's first rows.
  if (network.prediction && network.prediction->vocab_size < network.vocab_size)
    model.parameters -= int64_t(network.prediction->vocab_size) * network.hidden_size;
  model.formats.assign(formats.begin(), formats.end());
  std::ranges::stable_sort(model.formats, std::greater(), [](const auto& format) { return format.second; });
}

ModelInfo describe(const Checkpoint& checkpoint, const models::Network& network, const LoadOptions& options) {
  const Program& program = network.program;
  const CacheLayer keys = program.cache_layers.empty() ? CacheLayer() : program.cache_layers.front();
  ModelInfo model{.name = checkpoint.name,
                  .model_type = checkpoint.config.get<std::string>("model_type"),
                  .task = network.task,
                  .config = checkpoint.config.dump(),
                  .generation_config = models::generation_config(checkpoint).dump(),
                  .labels = network.labels,
                  .layers = network.layers,
                  .hidden_size = network.hidden_size,
                  .heads = network.heads,
                  .kv_heads = keys.kv_heads,
                  .head_dim = keys.head_dim,
                  .vocab_size = network.vocab_size,
                  .context = network.context,
                  .images = network.tower != nullptr || network.has_image_encoder,
                  .adapters = network.adapters};
  model.path = checkpoint.folder.empty() ? checkpoint.config.file() : checkpoint.folder.string();
  model.cache_bytes_per_token =
      cache_bytes(program, precision_of(checkpoint, program, options), network.context, {0, network.layers}) /
      network.context;
  model.state_bytes = state_bytes(program, {0, network.layers});
  return model;
}

Demand demand_of(const Checkpoint& checkpoint, const models::Network& network,
                 const std::optional<models::Network>& draft, const LoadOptions& options) {
  const Precision precision = precision_of(checkpoint, network.program, options);
  return {.precision = precision,
          .context = network.context,
          .insists = options.context > 0,
          .cache_bytes = options.cache_bytes,
          .reserved = draft ? weight_bytes(draft->program, precision, {0, draft->layers}) : 0,
          .gpu_layers = options.gpu_layers.value_or(0) < 0 ? std::nullopt : options.gpu_layers,
          .cpu_experts = options.cpu_experts,
          .threads = options.threads};
}

// On the devices that the options name.
Placement place_on_devices(const Program& program, const Demand& demand, const LoadOptions& options) {
  const DeviceOptions device_options = suited_to(program, {options.threads, options.tier});
  std::vector<std::unique_ptr<Device>> devices;
  std::string reason;
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = options.device.find(',', start);
    OpenedDevice opened = open_device(options.device.substr(start, end - start), device_options);
    devices.push_back(std::move(opened.device));
    reason = opened.reason;
  }
  Placement placement = place(program, demand, std::move(devices));
  if (placement.device && !reason.empty()) placement.summary += ": " + reason;
  return placement;
}

void add_placement(ModelInfo& model, const Placement& placement) {
  model.device = placement.summary;
  model.fits = placement.device != nullptr;
  model.host_bytes = placement.host_bytes;
  model.context_that_fits = placement.context;
}

std::unique_ptr<Device> device_of(Placement placement) {
  if (!placement.device) fail(ErrorKind::kOutOfMemory, "{}", placement.summary);
  return std::move(placement.device);
}

}  // namespace

void override_config(Checkpoint& checkpoint, const LoadOptions& options) {
  if (options.config_overrides.empty()) return;
  nlohmann::json settings = checkpoint.config.json();
  settings.update(overrides_of(options).json());
  checkpoint.config = {std::move(settings), checkpoint.config.file()};
}

void check_options(LoadOptions options) {
  overrides_of(options);
  if (options.token && std::ranges::any_of(*options.token, [](unsigned char c) { return c <= ' '; }))
    fail(ErrorKind::kInvalidArgument, "the token holds a space or a line break");
  check_limits(table_of(options));
  if (options.cache_type == "q8" && options.dtype == "float32")
    fail(ErrorKind::kInvalidArgument, "dtype float32 narrows nothing, so it cannot have a q8 cache");
  recipe_of(options);
  named_op(options.activation);
  named_op(options.logits_processor);
}

Checkpoint open_model(const std::string& model, const LoadOptions& options,
                      const std::filesystem::path& outline) {
  check_options(options);
  Checkpoint checkpoint =
      models::read_model(model, {.offline = options.local_files_only,
                                 .progress = file_progress(options.progress),
                                 .check = options.config_overrides.empty() ? models::check_stored : nullptr,
                                 .hub = {options.cache_dir, options.token},
                                 .subfolder = options.subfolder,
                                 .mmproj = options.mmproj,
                                 .outline = outline});
  override_config(checkpoint, options);
  return checkpoint;
}

LoadedModel::LoadedModel(const Checkpoint& checkpoint, const models::BuildOptions& how,
                         const LoadOptions& options)
    : generation(models::generation_config(checkpoint)) {
  check_options(options);
  models::Network network = build(checkpoint, how, options);
  if (network.generates() && !checkpoint.generation)
    checkpoint.find_file(kGenerationFile);                              // throws if in doubt
  if (!how.given_embeddings) load_tower(network, checkpoint, options);  // a Model's calls have no images
  load_adapters(network, checkpoint, options);
  std::optional<models::Network> draft = build_draft(network, options);
  info = describe(checkpoint, network, options);
  const Demand demand = demand_of(checkpoint, network, draft, options);
  Placement placement = place_on_devices(network.program, demand, options);
  add_placement(info, placement);
  std::unique_ptr<Device> device = device_of(std::move(placement));
  count_weights(info, network, demand.precision);
  log_debug("{} runs on {}", info.name, info.device);

  LoadOptions kept = options;
  kept.progress = nullptr;
  engine = std::make_unique<engine::Engine>(
      std::move(network), std::move(draft), std::move(device),
      engine::EngineOptions{
          .reopen_device =
              [=](const Program& program) { return device_of(place_on_devices(program, demand, kept)); },
          .scheduler = {demand.precision, options.cache_bytes, options.max_sequences, options.prompt_lookup,
                        options.whole_pages, options.threads},
          .max_queue = options.max_queue});
  info.context = info.context_that_fits = engine->context();
  if (info.context < options.context)
    fail(ErrorKind::kOutOfMemory, "a context of {} tokens was asked for, but the cache has room for {}",
         options.context, info.context);
}

TextModel load_with_tokenizer(const Checkpoint& checkpoint, const models::BuildOptions& build,
                              const LoadOptions& options) {
  auto tokenizer =
      std::async(std::launch::async, [&] { return std::make_shared<const text::Tokenizer>(checkpoint); });
  Model model(std::make_shared<LoadedModel>(checkpoint, build, options));
  return {std::move(model), tokenizer.get()};
}

ModelInfo describe_model(const std::string& model, const LoadOptions& options) {
  const Checkpoint checkpoint = open_model(model, options);
  models::Network network = build(checkpoint, {}, options);
  ImageSettings().load_tower(network, checkpoint, options);
  load_adapters(network, checkpoint, options);
  const Program& program = network.program;
  ModelInfo about = describe(checkpoint, network, options);
  count_weights(about, network, precision_of(checkpoint, program, options));
  return about;
}

ModelInfo inspect(const std::string& model, const LoadOptions& options) {
  const OutlineFolder outline, draft_outline;
  const Checkpoint checkpoint = open_model(model, options, outline.path());
  models::Network network = build(checkpoint, {}, options);
  ImageSettings().load_tower(network, checkpoint, options);
  load_adapters(network, checkpoint, options);
  const auto draft = build_draft(network, options, draft_outline.path());
  const Demand demand = demand_of(checkpoint, network, draft, options);
  ModelInfo about = describe(checkpoint, network, options);
  if (about.path.starts_with(outline.path().string())) about.path.clear();
  count_weights(about, network, demand.precision);
  add_placement(about, place_on_devices(network.program, demand, options));
  return about;
}

std::vector<DeviceInfo> devices() {
  constexpr std::array<const char*, 4> kKinds = {"discrete GPU", "integrated GPU", "software GPU", "CPU"};
  std::vector<DeviceInfo> all;
  for (const DeviceDescription& it : list_devices())
    all.push_back({it.id, it.name, kKinds[int(it.kind)], it.driver, it.tiers, it.memory});
  return all;
}

void set_debug_logging(bool enabled) { set_verbose(enabled); }

std::string_view version() { return PLANCHA_VERSION; }

}  // namespace plancha
