#include "plan/ops.h"

namespace plancha {

std::vector<Value> reads(const Op& op) {
  return std::visit(
      []<class Kind>(const Kind& it) {
        std::vector<Value> values;
        if constexpr (requires { it.in; }) values.push_back(it.in);
        if constexpr (std::is_same_v<Kind, Attention>) values.push_back(it.queries);
        if constexpr (std::is_same_v<Kind, Sample>) values.push_back(it.logits);
        if constexpr (std::is_same_v<Kind, Linear>) {
          if (it.residual) values.push_back(*it.residual);
        }
        if constexpr (std::is_same_v<Kind, Custom>) {
          values = it.inputs;
          if (it.factor) values.push_back(*it.factor);
        }
        return values;
      },
      op);
}

std::optional<Value> writes(const Op& op) {
  return std::visit(
      []<class Kind>(const Kind& it) {
        std::optional<Value> value;
        if constexpr (requires { it.out; }) value = it.out;
        if constexpr (std::is_same_v<Kind, RopeStore>) value = it.queries;
        return value;
      },
      op);
}

}  // namespace plancha
