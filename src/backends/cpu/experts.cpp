#include "backends/cpu/step.h"
#include "base/error.h"

namespace plancha::cpu {

void Step::operator()(const Route& /*op*/) const {
  fail(ErrorKind::kUnsupported, "experts do not run on this device");
}
void Step::operator()(const Experts& /*op*/) const {
  fail(ErrorKind::kUnsupported, "experts do not run on this device");
}

}  // namespace plancha::cpu
