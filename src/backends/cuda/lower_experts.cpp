#include "backends/cuda/lowering.h"
#include "base/error.h"

namespace plancha::cuda {

void Lowering::lower(const Route& /*op*/) {
  fail(ErrorKind::kUnsupported, "experts do not run on this device");
}
void Lowering::lower(const Experts& /*op*/) {
  fail(ErrorKind::kUnsupported, "experts do not run on this device");
}

}  // namespace plancha::cuda
