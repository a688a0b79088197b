#include "models/gguf_names.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "checkpoint/views.h"

namespace plancha::models {
namespace {

using Column = std::string GgufTensorName::*;

std::optional<RenamedTensor> rename(const GgufForm& form, std::string_view name, Column from, Column to) {
  if (!name.contains('.')) return std::nullopt;
  for (const GgufTensorName& entry : form.tensors) {
    const bool whole = entry.layout == GgufTensorName::kWhole || entry.layout == GgufTensorName::kStack;
    const size_t dot = whole ? name.size() : name.rfind('.');
    std::string source(entry.*from), target(entry.*to);
    int layer = 0;
    if (const size_t mark = source.find('#'); mark < dot) {
      std::from_chars(name.data() + mark, name.data() + dot, layer);
      source.replace(mark, 1, std::to_string(layer));
      target.replace(target.find('#'), 1, std::to_string(layer));
    }
    if (source == name.substr(0, dot)) return RenamedTensor{target.append(name.substr(dot)), &entry, layer};
  }
  return std::nullopt;
}

}  // namespace

void GgufForm::name_tensors(std::initializer_list<GgufTensorName> names) {
  for (const GgufTensorName& name : names) {
    std::erase_if(tensors, [&](const GgufTensorName& old) { return old.gguf == name.gguf; });
    tensors.push_back(name);
  }
}

void GgufForm::leave_out(std::initializer_list<std::string_view> names) {
  const auto named = [&](const auto& entry) { return std::ranges::contains(names, entry.gguf); };
  std::erase_if(settings, named);
  std::erase_if(tensors, named);
}

std::vector<GgufSetting> usual_settings() {
  return {{"context_length", "max_position_embeddings"},
          {"embedding_length", "hidden_size"},
          {"block_count", "num_hidden_layers"},
          {"feed_forward_length", "intermediate_size"},
          {"attention.head_count", "num_attention_heads"}};
}

std::optional<RenamedTensor> name_from_gguf(const GgufForm& form, std::string_view name) {
  auto renamed = rename(form, name, &GgufTensorName::gguf, &GgufTensorName::hugging_face);
  if (renamed && renamed->entry->layout == GgufTensorName::kBare)
    renamed->name.resize(renamed->name.rfind('.'));
  return renamed;
}

std::optional<RenamedTensor> name_for_gguf(const GgufForm& form, std::string_view name) {
  for (const std::string& full : {std::string(name), std::string(form.prefix).append(name),
                                  formatted("{}.weight", name), formatted("{}{}.weight", form.prefix, name)})
    if (auto renamed = rename(form, full, &GgufTensorName::hugging_face, &GgufTensorName::gguf))
      return renamed;
  return std::nullopt;
}

Tensor adjusted(const Tensor& tensor, float addend, float scale) {
  std::vector<float> values = tensor.to_floats();
  for (float& value : values) value = scale * (value + addend);
  return make_tensor(tensor.name, tensor.shape, values);
}

Tensor reordered(const Tensor& tensor, const std::function<int64_t(int64_t)>& source_row) {
  if (tensor.shape.size() > 1) return reorder_rows(tensor, source_row);
  const std::vector<float> bias = tensor.to_floats();
  std::vector<float> moved(bias.size());
  for (int64_t i = 0; i < std::ssize(bias); ++i) moved[i] = bias[source_row(i)];
  return make_tensor(tensor.name, tensor.shape, moved);
}

Tensor reorder_for_rope(const Tensor& tensor, int64_t head_dim, RopeOrder wanted) {
  if (tensor.shape.empty() || head_dim < 2 || head_dim % 2 != 0 || tensor.shape[0] % head_dim != 0)
    fail(ErrorKind::kBadFile, "tensor {} does not divide into RoPE heads of {}", tensor.name, head_dim);
  const auto source_row = [=](int64_t row) {
    const int64_t i = row % head_dim, half = head_dim / 2;
    return row - i + (wanted == RopeOrder::kHalves ? i % half * 2 + i / half : i % 2 * half + i / 2);
  };
  return reordered(tensor, source_row);
}

}  // namespace plancha::models
