#include "models/prediction.h"

#include <algorithm>

#include "base/strings.h"
#include "checkpoint/views.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// A guess would otherwise spend most of its time in the head. BPE numbers its tokens commonest first.
constexpr int kGuessedTokens = 1 << 16;
constexpr std::string_view kPredictingKey = "nextn_predict_layers";

Weight guessing_head(const Decoder& decoder, const Network& network) {
  if (network.vocab_size <= kGuessedTokens) return *decoder.tokens.head;
  const Scope head = decoder.root.has("lm_head") ? decoder.root / "lm_head" : decoder.model / "embed_tokens";
  return head.add(
      slice_rows(head.tensor("weight", {network.vocab_size, network.hidden_size}), 0, kGuessedTokens), kHead);
}

void name_prediction(GgufForm& form, int layer) {
  const std::string block = formatted("blk.{}.", layer);
  std::vector<GgufTensorName> names = {{block + "nextn.eh_proj", "mtp.fc"},
                                       {block + "nextn.enorm", "mtp.pre_fc_norm_embedding", kOther, kPlusOne},
                                       {block + "nextn.hnorm", "mtp.pre_fc_norm_hidden", kOther, kPlusOne},
                                       {block + "nextn.shared_head_norm", "mtp.norm", kOther, kPlusOne}};
  const auto inner = [](const std::string& name) { return name.substr(name.find('#') + 2); };
  for (const GgufTensorName& it : form.tensors)
    if (it.gguf.contains('#'))
      names.push_back({block + inner(it.gguf), "mtp.layers.0." + inner(it.hugging_face), it.role, it.layout});
  form.tensors.insert(form.tensors.begin(), names.begin(), names.end());  // the first match counts
}

}  // namespace

void write_with_prediction(Blueprint& blueprint, Decoder& decoder) {
  Network& network = blueprint.network;
  blueprint.builder.allow_unused({"mtp."});
  if (!blueprint.options.prediction || !network.generates() || !decoder.root.has("mtp"))
    return decoder.write();
  Prediction& prediction = network.prediction.emplace();
  prediction.source = decoder.final_norm(decoder.blocks(decoder.embed()));
  decoder_head(blueprint, prediction.source, decoder.tokens, std::identity());

  prediction.plan = blueprint.builder.begin_plan();
  const Scope mtp = (decoder.root / "mtp").beside(decoder.model.layers("layers", network.layers).back());
  const int hidden = network.hidden_size;
  // fc multiplies the two normed halves side by side.
  const Tensor both = mtp.tensor("fc.weight", {hidden, 2 * hidden});
  const auto half = [&](std::string_view norm, Value in, int column, std::optional<Value> other) {
    return mtp.linear({.in = decoder.pre_norm(mtp / norm, in),
                       .segments = {{mtp.add(slice_columns(both, column, hidden), kOther)}},
                       .residual = other});
  };
  Value x = half("pre_fc_norm_embedding", mtp.embed(decoder.tokens.table), 0, {});
  x = half("pre_fc_norm_hidden", mtp.input(hidden), hidden, x);
  x = decoder.mlp_block(mtp / "layers.0", decoder.attention_block(mtp / "layers.0", x));
  prediction.cache_layer = decoder.cache_layers.back();
  prediction.hidden = decoder.pre_norm(mtp / "norm", mtp.select(x));
  prediction.logits = mtp.linear({guessing_head(decoder, network)}, prediction.hidden);
  prediction.vocab_size = mtp.width(prediction.logits);
  mtp.sample(prediction.logits);
}

void read_prediction(GgufImport& file) {
  if (file.get<int>(kPredictingKey, 0) == 0) return;
  file.expect(kPredictingKey, 1);
  Json& config = file.config;
  const int layer = config["num_hidden_layers"] = config["num_hidden_layers"].get<int>() - 1;
  config["layer_types"].erase(config["layer_types"].size() - 1);
  config["mtp_num_hidden_layers"] = 1;
  const auto own = [&](std::string_view name) { return formatted("blk.{}.nextn.{}.weight", layer, name); };
  for (const char* copy : {"embed_tokens", "shared_head_head"}) file.tensors.erase(own(copy));
  if (file.has(own("eh_proj")) && file.has("output_norm.weight")) {  // it serves if there is no other
    Tensor norm = file.tensors.at("output_norm.weight");
    norm.name = own("shared_head_norm");
    file.tensors.emplace(norm.name, norm);
  }
  name_prediction(file.form, layer);
}

void write_prediction(GgufExport& file) {
  if (!file.network.prediction) {
    std::erase_if(file.tensors, [](const auto& entry) { return entry.first.starts_with("mtp."); });
    return;
  }
  file.setting(kPredictingKey) = 1;
  file.setting("block_count") = file.network.layers + 1;
  name_prediction(file.form, file.network.layers);
}

}  // namespace plancha::models
