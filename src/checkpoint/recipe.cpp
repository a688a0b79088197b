#include "checkpoint/recipe.h"

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

Format base_format(std::string_view name) {
  const std::string lower = lower_case(name);
  if (lower == "q8_0") return Format::kQ8_0;
  if (lower == "q4_0") return Format::kQ4_0;
  if (lower == "q4_k_m") return Format::kQ4_K;
  fail(ErrorKind::kInvalidArgument, "unknown quantisation '{}': use q8_0, q4_0 or q4_k_m", name);
}

// The first and last eighth of the layers and every third between, as Q4_K_M is commonly understood.
bool is_sensitive(const WeightRole& role) {
  const int edge = role.layers / 8;
  return (role.kind == WeightRole::kValue || role.kind == WeightRole::kDown) &&
         (role.layer < edge || role.layer >= 7 * role.layers / 8 || (role.layer - edge) % 3 == 2);
}

}  // namespace

Recipe::Recipe(std::string_view name) : base_(base_format(name)) {}

Tensor Recipe::apply(const Tensor& tensor, WeightRole role) const {
  const bool floats = info(tensor.format).to_floats || info(tensor.format).float8_codes;
  if (!floats || tensor.shape.size() < 2 || tensor.columns() % kBlockWeights != 0) return tensor;
  Format format = base_;
  if (role.kind == WeightRole::kHead ? base_ != Format::kQ8_0 : base_ == Format::kQ4_K && is_sensitive(role))
    format = Format::kQ6_K;
  if (tensor.columns() % info(format).file_block_weights != 0)
    format = format == Format::kQ4_K ? Format::kQ5_0 : Format::kQ8_0;
  return convert(tensor, format);
}

}  // namespace plancha
