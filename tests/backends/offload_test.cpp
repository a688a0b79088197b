#include "backends/offload.h"

#include <gmock/gmock.h>

#include "backends/cpu/cpu.h"
#include "backends/gpu/host.h"
#include "backends/placement.h"
#include "base/os.h"

// What goes where, for models of real sizes whose weights are only shapes.
namespace plancha::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

constexpr int64_t kGigabyte = 1'000'000'000;

/// A layer has 450 MB of experts beside a small MLP, or an MLP of 100 MB.
Program outline_of_model(int layers, bool has_experts) {
  const int width = has_experts ? 2048 : 4096, inner = has_experts ? 512 : 14336;
  Program program{.plans = {{}}};
  Plan& plan = program.plans[0];
  const auto weight = [&](int rows, int columns) {
    program.weights.push_back({"", Format::kQ4_K, {rows, columns}});
    return Weight(program.weights.size() - 1);
  };
  const auto value = [&](int columns, Rows rows = Rows::kTokens) {
    plan.values.push_back({rows, columns});
    return Value(plan.values.size() - 1);
  };
  const auto add = [&](auto op, int layer) {
    plan.ops.emplace_back(op);
    plan.layers.push_back(layer);
    return op.out;
  };
  Value x = add(Embed{value(width), weight(150000, width)}, 0);
  for (int layer = 0; layer < layers; ++layer) {
    program.cache_layers.push_back({has_experts ? 1 : 8, 128});
    x = add(Linear{x, value(width), {{weight(8192, width)}}}, layer);
    x = add(Attention{.queries = x, .out = value(width), .cache_layer = layer}, layer);
    const Value y = add(
        Linear{x, value(inner), {{weight(inner, width)}, {weight(inner, width)}}, Activation::kSilu, true},
        layer);
    x = add(Linear{y, value(width), {{weight(width, inner)}}}, layer);
    if (has_experts)
      x = add(Experts{x,
                      x,
                      value(width),
                      256,
                      8,
                      {{weight(256 * inner, width)}},
                      {weight(256 * inner, width)},
                      {weight(256 * width, inner)}},
              layer);
  }
  x = add(Select{x, value(width, Rows::kOutputs)}, layers - 1);
  add(Linear{x, value(150000, Rows::kOutputs), {{weight(150000, width)}}}, layers - 1);
  return program;
}

class CardOfSize : public gpu::GpuDevice {
 public:
  CardOfSize(int64_t free, DeviceKind kind)
      : free_(free), description_{.id = "gpu", .name = "card", .kind = kind} {}
  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return free_; }
  std::function<double()> bandwidth_probe() override { return {}; }
  std::unique_ptr<Runner> load_beside(const Program&, Precision, std::shared_ptr<gpu::Host>) override {
    return {};
  }

 private:
  int64_t free_;
  DeviceDescription description_;
};

Placement place_on_cards(const Program& program, const std::vector<int64_t>& sizes,
                         Demand demand = {.context = 4096}, DeviceKind kind = DeviceKind::kDiscreteGpu) {
  std::vector<std::unique_ptr<Device>> cards;
  for (const int64_t free : sizes) cards.push_back(std::make_unique<CardOfSize>(free, kind));
  return place(program, demand, std::move(cards));
}

TEST(Offloading, MovesExpertsThenMlpsThenTheRestAndLeavesRoomForTheContext) {
  const Program experts = outline_of_model(40, true), dense = outline_of_model(32, false);
  const auto moved = [](const Program& program, double gigabytes, Demand demand = {.context = 262144}) {
    const Room room{{0, 40}, int64_t(gigabytes * kGigabyte)};
    const Offload offload = choose_offload(program, demand, room);
    const int64_t cache = room.free - offload.device_bytes - offload.step_bytes;
    EXPECT_TRUE(offload.fits);
    EXPECT_GE(cache, std::min(cache_bytes(program, Precision::kAuto, offload.moved.empty() ? 4096 : 32768,
                                          room.layers),
                              room.free / 4));
    return moved_in_words(offload);
  };
  EXPECT_EQ(moved(experts, 24), "");
  EXPECT_THAT(moved(experts, 12), ContainsRegex("^the embeddings and the experts of 2[0-9] layers$"));
  EXPECT_THAT(moved(experts, 8), ContainsRegex("^the embeddings and the experts of 3[0-9] layers$"));
  EXPECT_THAT(moved(experts, 2.3),
              ContainsRegex("experts of 40 layers, the MLPs of 40 layers and the other"));
  EXPECT_EQ(moved(dense, 6), "");
  EXPECT_THAT(moved(dense, 4), ContainsRegex("^the embeddings and the MLPs of 2[0-9] layers$"));
  EXPECT_THAT(moved(dense, 8, {.context = 32768, .insists = true}), HasSubstr("the MLPs"));

  EXPECT_EQ(moved(experts, 80, {.context = 4096, .cpu_experts = 3}), "the experts of 3 layers");
  EXPECT_EQ(moved(experts, 80, {.context = 4096, .gpu_layers = 99, .cpu_experts = 99}),
            "the experts of 40 layers");
  EXPECT_EQ(moved(dense, 80, {.context = 4096, .gpu_layers = 20}),
            "the embeddings, the MLPs of 12 layers and the other matrices of 12 layers");
}

TEST(Offloading, StepsShortenOnASmallCard) {
  const Program program = outline_of_model(40, true);
  const auto chosen = [&](int64_t free) {
    return choose_offload(program, {.context = 4096}, {{0, 40}, free});
  };
  EXPECT_EQ(chosen(8 * kGigabyte).step_rows, 4096);
  EXPECT_LT(chosen(2 * kGigabyte).step_rows, 4096);
  EXPECT_TRUE(chosen(2 * kGigabyte).streams);
  EXPECT_FALSE(chosen(kGigabyte).streams);
  EXPECT_TRUE(chosen(kGigabyte).fits);
}

TEST(Offloading, ATiedHeadStays) {
  Program program = outline_of_model(1, false);
  std::get<Linear>(program.plans[0].ops.back()).segments[0].matrix = 0;
  for (const Movable& it : movables(program)) EXPECT_TRUE(it.streams());
}

TEST(Placing, SaysWhatWentWhereOrWhatDoesNotFit) {
  const Program small = outline_of_model(4, false);
  EXPECT_EQ(place_on_cards(small, {2 * kGigabyte}).summary, "gpu (card)");
  EXPECT_EQ(place_on_cards(small, {2 * kGigabyte}).context, 4096);
  EXPECT_THAT(
      place_on_cards(small, {kGigabyte}).summary,
      ContainsRegex(R"(^gpu \(card\), with the embeddings.* MB\) in host memory: the model does not fit)"));
  EXPECT_THAT(place_on_cards(small, {kGigabyte, kGigabyte}).summary,
              HasSubstr("2 layers on card, 2 layers on card"));
  EXPECT_THAT(place_on_cards(small, {kGigabyte / 2, kGigabyte / 2}).summary,
              ContainsRegex("^gpu,gpu .* in host memory"));
  EXPECT_THAT(place_on_cards(small, {kGigabyte / 100}).summary, ContainsRegex("^cpu .*does not fit"));
  EXPECT_THAT(place_on_cards(small, {2 * kGigabyte}, {.context = 4096, .gpu_layers = 0}).summary,
              ContainsRegex("^cpu "));
  EXPECT_THAT(place_on_cards(small, {kGigabyte / 2}, {.context = 4096, .gpu_layers = 4}).summary,
              HasSubstr("does not fit: gpu would hold 1.20 GB of weights and has 500.0 MB free"));

  Program huge = outline_of_model(40, true);
  for (const Movable& it : movables(huge))
    if (it.kind == Movable::Kind::kExperts) huge.weights[it.weights[0]].shape[0] <<= 12;
  const Placement refused = place_on_cards(huge, {8 * kGigabyte});
  EXPECT_FALSE(refused.device);
  EXPECT_THAT(refused.summary,
              ContainsRegex("gpu would hold .* 8.00 GB free; the host would hold [0-9.]+ GB of weights"));
}

TEST(Placing, AnIntegratedGpuAndTheHostHaveOneMemory) {
  // The GPU can use all of it, and the model is a quarter more.
  const int64_t memory = available_memory();
  Program program = outline_of_model(16, false);
  const int64_t rows = memory / 16 * 5 / 4 / stored_bytes(Format::kQ4_K, 4096);
  for (const Movable& it : movables(program))
    for (const Weight weight : it.weights)
      program.weights[weight].shape[0] = it.kind == Movable::Kind::kOther ? rows : 8;
  EXPECT_TRUE(place_on_cards(program, {memory}, {.context = 64}).device);
  EXPECT_FALSE(place_on_cards(program, {memory}, {.context = 64}, DeviceKind::kIntegratedGpu).device);
}

}  // namespace
}  // namespace plancha::test
