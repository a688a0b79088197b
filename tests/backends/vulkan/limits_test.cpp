#include <gtest/gtest.h>

#include <set>

#include "backends/gpu/glsl/lowering.h"
#include "backends/gpu/glsl/shader.h"
#include "backends/sketch.h"
#include "backends/vulkan/cards.h"
#include "backends/vulkan/gpu.h"
#include "base/strings.h"

// Real models' steps are lowered for each profile, and every dispatch is held against what the card reports.
namespace plancha::test {
namespace {

struct Shape {
  int width, inner, heads, kv_heads, head_dim, vocabulary;
  Format format;
  int experts = 0, chosen = 0;  // each `inner` wide
};

// One layer, whose matrices have shapes and no data.
Program decoder(const Shape& shape) {
  Sketch sketch;
  const auto matrix = [&](int rows, int columns) {
    sketch.program.weights.push_back({"", shape.format, {rows, columns}});
    return Linear::Segment{Weight(sketch.program.weights.size() - 1)};
  };
  const int width = shape.width, queries = shape.heads * shape.head_dim,
            keys = shape.kv_heads * shape.head_dim;
  const Linear::Segment table = matrix(shape.vocabulary, width);
  Value x = sketch.embed({.tokens = table.matrix});
  Value y = sketch.linear({.in = sketch.norm(x), .segments = {matrix(queries + 2 * keys, width)}});
  y = sketch.rope_store({.in = y,
                         .heads = shape.heads,
                         .cache_layer = sketch.cache_layer({shape.kv_heads, shape.head_dim}),
                         .rotary = 0});
  y = sketch.attention({.queries = y, .heads = shape.heads, .mask = Mask::kCausal});
  x = sketch.linear({.in = y, .segments = {matrix(width, queries)}, .residual = x});
  y = sketch.norm(x);
  if (const int count = shape.experts) {
    const auto stack = [&](int rows, int columns) {
      return Experts::Stack{matrix(count * rows, columns).matrix};
    };
    const Route route{.in = y, .router = sketch.matrix(Format::kF32, count, width), .chosen = shape.chosen};
    x = sketch.experts({.in = y,
                        .route = sketch.route(route),
                        .count = count,
                        .chosen = shape.chosen,
                        .gate = stack(shape.inner, width),
                        .up = stack(shape.inner, width),
                        .down = stack(width, shape.inner),
                        .residual = x});
  } else {
    y = sketch.linear(
        {.in = y, .segments = {matrix(shape.inner, width), matrix(shape.inner, width)}, .gated = true});
    x = sketch.linear({.in = y, .segments = {matrix(width, shape.inner)}, .residual = x});
  }
  const Value logits = sketch.linear({.in = sketch.norm(sketch.select(x)), .segments = {table}});
  sketch.plan().ops.emplace_back(Sample{logits});
  return sketch.program;
}

// OpSpecConstantOp's opcodes, as far as arrays' lengths use them.
std::optional<uint32_t> compute(uint32_t opcode, uint32_t a, uint32_t b, uint32_t c) {
  // clang-format off
  switch (opcode) {
    case 128: return a + b;   case 130: return a - b;  case 132: return a * b;
    case 134: case 135: return b != 0 ? a / b : 0;     case 137: return b != 0 ? a % b : 0;
    case 166: case 197: return a | b;                  case 167: case 199: return a & b;
    case 196: return a << b;
    case 168: return a == 0;  case 169: return a != 0 ? b : c;
    case 170: return a == b;  case 171: return a != b;
    case 172: return a > b;   case 174: return a >= b; case 176: return a < b;  case 178: return a <= b;
    default: return std::nullopt;
  }
  // clang-format on
}

// The shared memory that a kernel declares, read from its SPIR-V; -1 if any array comes out empty.
int64_t shared_bytes(const gpu::Kernel& kernel, int subgroup) {
  enum {
    kBool = 20,
    kInt,
    kFloat,
    kVector,
    kArray = 28,
    kPointer = 32,
    kTrue = 41,
    kFalse,
    kConstant,
    kSpecTrue = 48,
    kSpecFalse,
    kSpecConstant,
    kSpecOp = 52,
    kFunction = 54,
    kVariable = 59,
    kDecorate = 71
  };
  constexpr uint32_t kSpecId = 1, kWorkgroup = 4;
  static std::map<std::string_view, glsl::Shader> shaders;
  const auto code = glsl::embedded_shaders().at(kernel.name);
  const auto& ids = shaders.try_emplace(kernel.name, code).first->second.constants;
  std::map<uint32_t, uint32_t> given = {{ids.at("SUBGROUP"), subgroup}};
  for (const auto& [name, value] : kernel.constants) given[ids.at(std::string(name))] = value;

  std::vector<std::optional<uint32_t>> known(code[3]);  // a constant's value, or a type's bytes
  int64_t total = 0;
  for (const uint32_t* it = &code[5]; (it[0] & 0xffff) != kFunction; it += it[0] >> 16) {
    const uint32_t opcode = it[0] & 0xffff, words = it[0] >> 16;
    const auto operand = [&](uint32_t i) {
      return i < words && it[i] < known.size() ? known[it[i]].value_or(0) : 0;
    };
    const auto unless_given = [&](uint32_t value) { known[it[2]] = known[it[2]].value_or(value); };
    if (opcode == kDecorate && it[2] == kSpecId && given.contains(it[3])) known[it[1]] = given[it[3]];
    if (opcode == kTrue || opcode == kFalse || opcode == kSpecTrue || opcode == kSpecFalse)
      unless_given(opcode == kTrue || opcode == kSpecTrue);
    if (opcode == kConstant || opcode == kSpecConstant) unless_given(it[3]);
    if (opcode == kSpecOp) known[it[2]] = compute(it[3], operand(4), operand(5), operand(6));
    if (opcode == kBool || opcode == kInt || opcode == kFloat) known[it[1]] = opcode == kBool ? 4 : it[2] / 8;
    if (opcode == kVector) known[it[1]] = operand(2) * it[3];
    if (opcode == kArray && operand(3) == 0) return -1;
    if (opcode == kArray && known[it[2]]) known[it[1]] = operand(2) * operand(3);
    if (opcode == kPointer) known[it[1]] = known[it[3]];
    if (opcode == kVariable && it[3] == kWorkgroup) total += known[it[1]].value();
  }
  return total;
}

std::string problem_of(const gpu::Kernel& kernel, const Card& card, int subgroup) {
  uint32_t threads = 0;
  std::string text(kernel.name);
  for (const auto& [name, value] : kernel.constants) {
    if (name == "THREADS") threads = value;
    if (value != 0) text += formatted(" {}={}", name, value);
  }
  const int64_t bytes = shared_bytes(kernel, subgroup);
  const bool fits = bytes >= 0 && bytes <= card.shared_bytes && threads <= card.threads &&
                    threads % subgroup == 0 && (card.pins == 0 || threads / subgroup <= card.subgroups);
  return fits ? "" : formatted("{} with {} shared bytes", text, bytes);
}

gpu::StepShape step_of(int sequences, int tokens, int depth) {
  return gpu::shape_of({.spans = std::vector<Span>(sequences, {depth, tokens}),
                        .tokens = std::vector<int32_t>(size_t(sequences) * tokens),
                        .outputs = std::vector<Output>(sequences),
                        .samplings = std::vector<Sampling>(sequences)});
}

void expect_within_limits(const Card& card, glsl::Target target, std::set<gpu::Kernel>& seen) {
  std::mt19937 random(1);
  for (const auto& [sequences, tokens, depth] :
       {std::tuple(1, 1, 40000), {2, 1, 0}, {1, 7, 900}, {24, 1, 900}, {256, 1, 0}, {1, 512, 40000}}) {
    for (const bool is_tuned : {false, true}) {
      target.choose = [&](const glsl::Problem& problem) {
        const auto all = glsl::candidates(target.device, problem);
        return all.at(is_tuned && !all.empty() ? random() % all.size() : 0);
      };
      const gpu::StepShape step = step_of(sequences, tokens, depth);
      const gpu::StepLayout layout(target.program, step);
      const gpu::Schedule schedule = glsl::Lowering(target, step, layout, 0.02).take();
      ASSERT_LE(schedule.arena_bytes,
                static_cast<const vulkan::Capabilities&>(target.device).largest_allocation);
      for (const gpu::Dispatch& it : schedule.dispatches) {
        for (const uint32_t count : it.workgroups)
          ASSERT_TRUE(count >= 1 && count <= card.workgroups) << it.label;
        ASSERT_EQ(seen.insert(it.kernel).second ? problem_of(it.kernel, card, target.device.subgroup) : "",
                  "");
      }
    }
  }
}

TEST(Limits, EveryLaunchSuitsEveryProfile) {
  for (const Shape& shape : {Shape{384, 1536, 12, 12, 32, 30522, Format::kF32},
                             {896, 4864, 14, 2, 64, 151936, Format::kQ5_0},
                             {2048, 8192, 32, 8, 64, 128256, Format::kBF16},
                             {2560, 6912, 32, 8, 80, 32000, Format::kQ8_0},
                             {3072, 24576, 16, 4, 256, 256000, Format::kIQ4_XS},
                             {4096, 14336, 32, 8, 128, 128256, Format::kIQ1_M},
                             {5376, 21504, 32, 4, 512, 262144, Format::kQ4_0},
                             {3584, 18944, 28, 4, 128, 152064, Format::kQ6_K},
                             {8192, 28672, 64, 8, 128, 128256, Format::kQ4_K},
                             {2048, 512, 16, 2, 256, 151936, Format::kQ4_K, 512, 10},
                             {4096, 14336, 32, 8, 128, 32000, Format::kQ4_K, 8, 2},
                             {2880, 2880, 64, 8, 64, 201088, Format::kMXFP4, 32, 4}}) {
    const Program program = decoder(shape);
    for (const Card& card : profiles()) {
      const PretendedCards cards({card});
      const vulkan::Capabilities device = vulkan::find_devices({}).at(0);
      std::set<gpu::Kernel> seen;
      for (const Precision precision : {Precision::kAuto, Precision::kFloat32}) {
        const gpu::Weights weights(program, precision, device.largest_allocation,
                                   [](int64_t, gpu::Place) { return 0; });
        for (const vulkan::Tier tier : device.tiers) {
          SCOPED_TRACE(formatted("{}, tier {}, width {}", card.name, name_of(tier), shape.width));
          if (precision == Precision::kAuto || tier == vulkan::Tier::kPortable)
            expect_within_limits(card, {device, tier, precision, {}, program, weights}, seen);
        }
      }
    }
  }
}

}  // namespace
}  // namespace plancha::test
