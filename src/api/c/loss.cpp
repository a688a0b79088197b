#include <algorithm>
#include <cmath>

#include "api/c/boundary.h"

using namespace plancha;
using namespace plancha::c;

namespace {

double cross_entropy(std::span<const float> logits, float target) {
  if (!(target >= 0 && target < float(logits.size())) || target != std::floor(target)) {
    fail(ErrorKind::kInvalidArgument, "label {} is not one of the {} classes", target, logits.size());
  }
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  return std::log(sum) + largest - logits[size_t(target)];
}

double binary_cross_entropy(double logit, double target) {
  return std::max(logit, 0.0) - logit * target + std::log1p(std::exp(-std::abs(logit)));
}

double squared_error(double value, double target) { return (value - target) * (value - target); }

double mean_loss(std::string_view name, std::span<const float> logits, const float* targets, size_t rows) {
  double sum = 0;
  if (name == "cross-entropy") {
    for (size_t row = 0; row < rows; ++row) {
      const size_t columns = logits.size() / rows;
      sum += cross_entropy(logits.subspan(row * columns, columns), targets[row]);
    }
    return sum / double(rows);
  }
  if (name != "binary-cross-entropy" && name != "squared-error") {
    fail(ErrorKind::kInvalidArgument, "unknown loss {}", name);
  }
  const auto term = name == "squared-error" ? squared_error : binary_cross_entropy;
  for (size_t i = 0; i < logits.size(); ++i) sum += term(logits[i], targets[i]);
  return sum / double(logits.size());
}

}  // namespace

plancha_status plancha_loss(const char* name, const float* logits, const float* targets, size_t rows,
                            size_t columns, float* loss) {
  return guard([&] {
    *required(loss, "loss") = float(mean_loss(required(name, "name"), list(logits, rows * columns, "logits"),
                                              required(targets, "targets"), rows));
  });
}
