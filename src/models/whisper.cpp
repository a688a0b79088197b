// Whisper. As in T5, the encoder uses cache layer 0 of its own pages as scratch, and ends by filling every
// layer of those pages with the keys and values that the decoder's cross-attention reads.
#include "checkpoint/views.h"
#include "models/family.h"

namespace plancha::models {
namespace {

constexpr float kWhisperEpsilon = 1e-5F;
constexpr int kWhisperTaps = 3, kMostAlignmentHeads = 256;

// A row holds the frames for three neighbouring outputs of the first convolution, which are the taps of the
// second. They are laid out a channel at a time, as the second's kernel is.
Value convolve_frames(Blueprint& blueprint, const Scope& encoder) {
  const int64_t hidden = blueprint.network.hidden_size, bands = blueprint.network.hearing->bands;
  const int64_t outputs = hidden * kWhisperTaps, inputs = Hearing::kRowFrames * bands;
  const Tensor first = encoder.tensor("conv1.weight", {hidden, bands, kWhisperTaps});
  const Tensor second = encoder.tensor("conv2.weight", {hidden, hidden, kWhisperTaps});
  const std::vector<float> kernel = first.to_floats(),
                           bias = encoder.tensor("conv1.bias", {hidden}).to_floats();
  std::vector<float> banded(outputs * inputs), biases(outputs), kept(2 * outputs, 1);
  for (int64_t row = 0; row < outputs; ++row) {
    const int64_t channel = row / kWhisperTaps, shift = row % kWhisperTaps;
    for (int64_t i = 0; i < bands * kWhisperTaps; ++i)
      banded[row * inputs + (shift + i % kWhisperTaps) * bands + i / kWhisperTaps] =
          kernel[channel * bands * kWhisperTaps + i];
    biases[row] = bias[channel];
    if (shift == 0) kept[row] = 0;  // the window's first row has token 0, and padding to its left
  }
  const auto matrix = [&](const Tensor& stored, std::vector<int64_t> shape, std::span<const float> values) {
    return encoder.add(convert(make_tensor(stored.name, std::move(shape), values), stored.format));
  };
  Value x = encoder.linear({.in = encoder.input(int(inputs)),
                            .segments = {{matrix(first, {outputs, inputs}, banded),
                                          encoder.add(make_tensor(first.name, {outputs}, biases))}},
                            .activation = Activation::kGelu});
  x = encoder.map({.in = x, .factor = encoder.embed(matrix(first, {2, outputs}, kept))});
  const Weight places = encoder.weight("embed_positions.weight", {blueprint.network.hearing->rows, hidden});
  return encoder.linear({.in = x,
                         .segments = {{matrix(second, {hidden, outputs}, second.to_floats()),
                                       encoder.weight("conv2.bias", {hidden})}},
                         .activation = Activation::kGelu,
                         .residual = encoder.embed({.tokens = places, .scale = 0, .positions = places})});
}

// Keys alone have no bias.
Value project_heads(const Scope& attention, std::initializer_list<std::string_view> names, Value in) {
  const int hidden = attention.width(in);
  Linear op{.in = in};
  for (const std::string_view name : names) {
    const Scope module = attention / name;
    op.segments.push_back({module.add(module.tensor("weight", {hidden, hidden}),
                                      name == "v_proj" ? WeightRole::kValue : WeightRole::kOther)});
    if (name != "k_proj") op.segments.back().bias = module.weight("bias", {hidden});
  }
  return attention.linear(op);
}

Value attend_heads(const Scope& attention, Value projected, Value x, const AttentionOptions& options) {
  return attention.linear({{"out_proj", attention.width(x)}}, attention.attention(projected, options),
                          {.bias = true, .residual = x});
}

Value whisper_self_attention(const Scope& layer, Value x, const AttentionOptions& options) {
  const Value y = layer.layer_norm("self_attn_layer_norm", x, kWhisperEpsilon);
  const Scope attention = layer / "self_attn";
  return attend_heads(attention, project_heads(attention, {"q_proj", "k_proj", "v_proj"}, y), x, options);
}

Value whisper_feed_forward(const Scope& layer, Value x, int width, const AnyActivation& activation) {
  Value y = layer.layer_norm("final_layer_norm", x, kWhisperEpsilon);
  y = layer.linear({{"fc1", width}}, y, {.bias = true, .activation = activation});
  return layer.linear({{"fc2", layer.width(x), WeightRole::kDown}}, y, {.bias = true, .residual = x});
}

// Each is a layer and a head.
std::vector<std::pair<int, int>> alignment_heads(const Config& config, int layers, int heads) {
  std::vector<std::pair<int, int>> pairs;
  for (const Config& entry : config.get<std::vector<Config>>("alignment_heads", {})) {
    const auto pair = entry.as<std::vector<int>>();
    if (pair.size() != 2 || pair[0] < 0 || pair[1] < 0 || pairs.size() == kMostAlignmentHeads)
      config.refuse("alignment_heads", "must be a short list of layers and heads");
    // Distilled models may still list their teacher's.
    if (pair[0] >= layers || pair[1] >= heads) return {};
    pairs.emplace_back(pair[0], pair[1]);
  }
  return pairs;
}

void write_whisper(Blueprint& blueprint) {
  Network& network = blueprint.network;
  const int hidden = network.hidden_size = blueprint.size("d_model", 384);
  const int heads = network.heads = blueprint.size("decoder_attention_heads", 6);
  const int head_dim = blueprint.even_head_dim("decoder_attention_heads");
  blueprint.refuse_if(blueprint.size("encoder_attention_heads", 6) != heads, "encoder_attention_heads");
  const int encoder_count = blueprint.layer_count("encoder_layers", 4);
  const int decoder_count = blueprint.layer_count("decoder_layers", 4);
  const AnyActivation activation = blueprint.activation("activation_function", "gelu");
  const auto aligned = alignment_heads(blueprint.config, decoder_count, heads);
  network.layers = std::max(encoder_count, decoder_count);
  network.vocab_size = blueprint.size("vocab_size", 51865);
  network.context = network.position_rows = blueprint.size("max_target_positions", 448);
  Hearing& hearing = network.hearing.emplace(
      Hearing{blueprint.size("num_mel_bins", 80), blueprint.size("max_source_positions", 1500)});
  const Scope model = blueprint.builder.base("model"), encoder = model / "encoder",
              decoder = model / "decoder";
  const std::vector<Scope> decoder_layers = decoder.layers("layers", decoder_count);

  Stack& source = network.encoder.emplace(Stack{blueprint.builder.begin_plan()});
  for (int layer = 0; layer < decoder_count; ++layer) blueprint.builder.add_cache_layer({heads, head_dim});
  Value x = convolve_frames(blueprint, encoder);
  for (const Scope& layer : encoder.layers("layers", encoder_count)) {
    source.hidden_states.push_back(x);
    x = whisper_self_attention(layer, x, {.heads = heads, .cache_layer = 0, .mask = Mask::kBidirectional});
    x = whisper_feed_forward(layer, x, blueprint.size("encoder_ffn_dim", 1536), activation);
  }
  x = source.hidden_states.emplace_back(encoder.layer_norm("layer_norm", x, kWhisperEpsilon));
  std::optional<Tensor> keys;
  for (const auto& [layer, head] : aligned) {
    const Tensor all = decoder_layers[layer].tensor("encoder_attn.k_proj.weight", {hidden, hidden});
    const Tensor rows = slice_rows(all, int64_t(head) * head_dim, head_dim);
    keys = keys ? join_rows(*keys, rows) : rows;
  }
  if (keys) hearing.keys = encoder.linear({encoder.add(*keys)}, x);
  for (const Scope& layer : decoder_layers)
    layer.store(project_heads(layer / "encoder_attn", {"k_proj", "v_proj"}, x), layer.layer());

  Stack& target = network.decoder.emplace(Stack{blueprint.builder.begin_plan()});
  const Vocabulary tokens =
      vocabulary(blueprint, decoder / "embed_tokens", blueprint.builder.root() / "proj_out",
                 blueprint.config.get<bool>("tie_word_embeddings", true));
  x = decoder.embed(tokens.table, decoder.weight("embed_positions.weight", {network.position_rows, hidden}));
  std::vector<Value> queries;
  for (const Scope& layer : decoder_layers) {
    target.hidden_states.push_back(x);
    x = whisper_self_attention(layer, x,
                               {.heads = heads, .cache_layer = layer.layer(), .mask = Mask::kCausal});
    const Value y = layer.layer_norm("encoder_attn_layer_norm", x, kWhisperEpsilon);
    queries.push_back(project_heads(layer / "encoder_attn", {"q_proj"}, y));
    x = attend_heads(layer / "encoder_attn", queries.back(), x,
                     {.heads = heads, .cache_layer = layer.layer(), .mask = Mask::kCross});
    x = whisper_feed_forward(layer, x, blueprint.size("decoder_ffn_dim", 1536), activation);
  }
  for (const auto& [layer, head] : aligned) hearing.heads.push_back({queries[layer], head * head_dim});
  decoder_head(blueprint, x, tokens,
               [&](Value in) { return decoder.layer_norm("layer_norm", in, kWhisperEpsilon); });
}

}  // namespace

Family whisper() {
  return {.model_types = {"whisper"}, .write = write_whisper, .usual_task = Task::kSpeechRecognition};
}

}  // namespace plancha::models
