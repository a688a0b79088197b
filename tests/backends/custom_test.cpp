#include "plan/custom.h"

#include <cmath>
#include <numeric>

#include "backends/harness.h"

namespace plancha::test {
namespace {

/// Minus infinity where x is over the first parameter; elsewhere x * y + z * the last.
CustomKernel blend() {
  return {.name = "blend",
          .glsl = R"(void main() {
            EACH(i) result.at[i] = x.at[i] > parameters[0] ? -1.0 / 0.0 : x.at[i] * y.at[i] + z.at[i] * parameters[7];
          })",
          .cuda = R"(KERNEL {
            EACH(i) in.result[i] = in.x[i] > in.parameters[0] ? -INFINITY : in.x[i] * in.y[i] + in.z[i] * in.parameters[7];
          })",
          .cpu =
              [](const KernelCall& it) {
                for (int64_t i = 0; i < it.rows * it.width; ++i)
                  it.result[i] =
                      it.x[i] > it.parameters[0] ? -INFINITY : it.x[i] * it.y[i] + it.z[i] * it.parameters[7];
              },
          .parameters = {100, 0, 0, 0, 0, 0, 0, 0.5F}};
}

CustomKernel centre() {
  return {.name = "centre",
          .glsl = R"(shared float sums[THREADS];
            void main() {
              float sum = 0;
              EACH(i) sum += x.at[i];
              sums[gl_LocalInvocationID.x] = sum;
              barrier();
              sum = 0;
              for (int i = 0; i < THREADS; ++i) sum += sums[i];
              EACH(i) result.at[i] = x.at[i] - sum / width;
            })",
          .cuda = R"(KERNEL {
              __shared__ float sums[THREADS];
              float sum = 0;
              EACH(i) sum += in.x[i];
              sums[threadIdx.x] = sum;
              __syncthreads();
              sum = 0;
              for (int i = 0; i < THREADS; ++i) sum += sums[i];
              EACH(i) in.result[i] = in.x[i] - sum / in.width;
            })",
          .cpu =
              [](const KernelCall& it) {
                for (int64_t start = 0; start < it.rows * it.width; start += it.width) {
                  const double mean =
                      std::accumulate(it.x + start, it.x + start + it.width, 0.0) / double(it.width);
                  for (int64_t i = start; i < start + it.width; ++i) it.result[i] = float(it.x[i] - mean);
                }
              },
          .whole_rows = true};
}

class Customs : public BackendTest {
 protected:
  Custom& add(CustomKernel kernel, std::vector<Value> inputs) {
    Custom op = custom_op(std::make_shared<const CustomKernel>(std::move(kernel)));
    op.out = sketch.value(sketch.width(inputs[0]), sketch.plan().values[inputs[0]].rows);
    op.inputs = std::move(inputs);
    return std::get<Custom>(sketch.plan().ops.emplace_back(std::move(op)));
  }
};
PLANCHA_ON_EVERY_BACKEND(Customs);

TEST_P(Customs, ReadEveryInputAndParameter) {
  std::vector<Value> wanted;
  for (const int width : {1, 301}) {
    wanted.push_back(add(blend(), {sketch.input(width), sketch.input(width), sketch.input(width)}).out);
    wanted.push_back(add(blend(), {sketch.input(width)}).out);
  }
  load();
  check(sketch.batch({{.length = 37}}, wanted), kFloatNoise);
}

TEST_P(Customs, AWorkgroupCanSumItsRow) {
  const Value out = add(centre(), {sketch.input(1001)}).out;
  load();
  check(sketch.batch({{.length = 5}}, {out}), kFloatNoise);
}

TEST_P(Customs, GateBetweenProducts) {
  const Value in = sketch.norm(sketch.input(128));
  const Value gate = sketch.linear(in, Format::kF16, 256), up = sketch.linear(in, Format::kF16, 256);
  Custom& op = add(centre(), {gate});
  op.factor = up;
  const Value out = sketch.linear(op.out, Format::kF16, 77);
  load();
  for (const int rows : {1, 1, 1, 9, 200}) check(sketch.batch({{.length = rows}}, {out}), 2 * noise());
}

TEST_P(Customs, MinusInfinityBansAToken) {
  CustomKernel kernel = blend();
  kernel.parameters[0] = 1;
  Custom& op = add(std::move(kernel), {sketch.input(5000, Rows::kOutputs)});
  op.bans = true;
  sketch.plan().ops.emplace_back(Sample{op.out});
  load();
  Batch batch = sketch.batch({{.length = 1}, {.length = 1}}, {});
  batch.samplings = {{.temperature = 0}, {.temperature = 1, .top_p = 0.9F, .key = 5}};
  check(batch, kFloatNoise);
}

}  // namespace
}  // namespace plancha::test
