// Images in prompts: the cache, steps beside other requests, and the tower's memory. Python's tests have the
// numbers.
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "backends/cpu/cpu.h"
#include "backends/devices.h"
#include "engine/stepper.h"
#include "models/tower.h"

namespace plancha::test {
namespace {

constexpr int kPatchPixels = 2, kTowerWidth = 16, kTowerLayers = 4;
constexpr int kTowerCellWidth = 4 * kTowerWidth;

struct TowerMaker {
  Checkpoint checkpoint;
  std::mt19937 random{7};

  void add(const std::string& name, std::vector<int64_t> shape) {
    std::vector<float> values(std::reduce(shape.begin(), shape.end(), int64_t(1), std::multiplies()));
    for (float& value : values) value = std::normal_distribution<float>(0, 0.4F)(random);
    checkpoint.tensors[name] = make_tensor(name, std::move(shape), values);
  }
  void add_module(const std::string& name, std::vector<int64_t> shape) {
    add(name + ".bias", {shape.front()});
    add(name + ".weight", std::move(shape));
  }
  models::Network finish(const Checkpoint& text, std::string_view config) {
    nlohmann::json whole = nlohmann::json::parse(config);
    whole["text_config"] = text.config.json();
    checkpoint.config = {std::move(whole), "config.json"};
    models::Network network = models::build_network(text, {});
    models::add_tower(network, models::vision_model(checkpoint));
    return network;
  }
};

// Its tower has windows, and its positions have three axes.
models::Network with_qwen_tower() {
  const Checkpoint text = tiny_llama(R"(, "rope_parameters": {"mrope_section": [1, 1, 1]})");
  TowerMaker maker;
  maker.add("visual.patch_embed.proj.weight", {kTowerWidth, 3, 2, kPatchPixels, kPatchPixels});
  for (int index = 0; index < kTowerLayers; ++index) {
    const std::string layer = formatted("visual.blocks.{}.", index);
    for (const char* norm : {"norm1.weight", "norm2.weight"}) maker.add(layer + norm, {kTowerWidth});
    maker.add_module(layer + "attn.qkv", {int64_t(3) * kTowerWidth, kTowerWidth});
    for (const char* name : {"attn.proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"})
      maker.add_module(layer + name, {kTowerWidth, kTowerWidth});
  }
  maker.add("visual.merger.ln_q.weight", {kTowerWidth});
  maker.add_module("visual.merger.mlp.0", {kTowerCellWidth, kTowerCellWidth});
  maker.add_module("visual.merger.mlp.2", {text.config.get<int>("hidden_size"), kTowerCellWidth});
  return maker.finish(text, R"({"model_type": "qwen2_5_vl", "vision_config": {"depth": 4, "hidden_size": 16,
      "intermediate_size": 16, "num_heads": 2, "patch_size": 2, "window_size": 12, "fullatt_block_indexes": [1, 3]}})");
}

// Its images' rows see each other, and its decoder has a window of 8.
models::Network with_gemma_tower() {
  const Checkpoint text = tiny_mixed(8, 1);
  TowerMaker maker;
  maker.add_module("vision_tower.embeddings.patch_embedding", {kTowerWidth, 3, kPatchPixels, kPatchPixels});
  maker.add("vision_tower.embeddings.position_embedding.weight", {144, kTowerWidth});
  const std::string layer = "vision_tower.encoder.layers.0.";
  for (const std::string& norm :
       {layer + "layer_norm1", layer + "layer_norm2", std::string("vision_tower.post_layernorm")})
    maker.add_module(norm, {kTowerWidth});
  for (const char* name : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj",
                           "mlp.fc1", "mlp.fc2"})
    maker.add_module(layer + name, {kTowerWidth, kTowerWidth});
  maker.add("multi_modal_projector.mm_soft_emb_norm.weight", {kTowerWidth});
  maker.add("multi_modal_projector.mm_input_projection_weight",
            {kTowerWidth, text.config.get<int>("hidden_size")});
  return maker.finish(
      text, R"({"model_type": "gemma3", "mm_tokens_per_image": 36, "vision_config": {"hidden_size": 16,
      "num_hidden_layers": 1, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 2, "image_size": 24}})");
}

// Of so many cells in each view. Images differ only in their last row of pixels.
std::shared_ptr<const media::PreparedImage> noise_image(int rows, int columns, uint8_t seed, int views = 1) {
  auto image = std::make_shared<media::PreparedImage>(media::Digest{seed, uint8_t(rows), uint8_t(columns)});
  image->patch = kPatchPixels;
  for (auto& levels : image->levels)
    for (int level = 0; level < 256; ++level) levels[level] = float(level - 128) / 32;
  std::mt19937 random(1);
  for (int view = 0; view < views; ++view) {
    media::Pixels& pixels = image->views.emplace_back(2 * kPatchPixels * columns, 2 * kPatchPixels * rows);
    for (int y = 0; y < pixels.height; ++y) {
      if (y + 1 == pixels.height) random.seed(seed);
      std::generate_n(pixels.row(y), 3 * pixels.width, [&] { return uint8_t(random()); });
    }
  }
  return image;
}

using ImageList = std::vector<std::shared_ptr<const media::PreparedImage>>;

// Text, and then each image with text after it.
std::vector<engine::Job> jobs_with(const Stepper& stepper, const ImageList& images, int text_seed = 1) {
  Tokens prompt = random_tokens(19, text_seed);
  std::vector<media::PlacedImage> placed;
  for (const auto& image : images) {
    std::vector<int>& places = placed.emplace_back(image).places;
    places.resize(image->patch_rows(0) * image->patch_columns(0) / 4);
    std::iota(places.begin(), places.end(), int(prompt.size()));
    prompt = joined(joined(prompt, Tokens(places.size(), 3)), random_tokens(5, 2));
  }
  auto jobs = stepper.jobs({prompt}, {.max_new_tokens = 12});
  jobs.front().images = std::move(placed);
  return jobs;
}

Generated reply_to(Stepper& stepper, std::vector<engine::Job> jobs) {
  const Stepper::Call& call = stepper.add(std::move(jobs));
  stepper.finish(call);
  EXPECT_EQ(call.error, "");
  return call.replies.front();
}

// In one step, with nothing cached.
Tokens unshared_reply(const models::Network& network, const ImageList& images) {
  Stepper stepper(network, cpu::open({.threads = 1}),
                  {.precision = Precision::kFloat32, .prompt_lookup = false});
  return reply_to(stepper, jobs_with(stepper, images)).tokens;
}

TEST(Images, AnImageThatWasSeenIsNeitherEncodedNorReadAgain) {
  const auto a = noise_image(6, 6, 1), b = noise_image(6, 6, 2);
  for (const models::Network& network : {with_qwen_tower(), with_gemma_tower()}) {
    Rig gpu;
    Stepper stepper(network, pretended_gpu(gpu));
    const Generated first = reply_to(stepper, jobs_with(stepper, {a})),
                    other = reply_to(stepper, jobs_with(stepper, {b})),
                    again = reply_to(stepper, jobs_with(stepper, {a})),
                    both = reply_to(stepper, jobs_with(stepper, {a, b}));
    EXPECT_EQ(first.tokens, unshared_reply(network, {a}));
    EXPECT_EQ(other.tokens, unshared_reply(network, {b}));
    EXPECT_EQ(again.tokens, first.tokens);
    EXPECT_EQ(both.tokens, unshared_reply(network, {a, b}));
    EXPECT_LE(other.cached, 19);
    EXPECT_EQ(again.cached, 19 + 36 + 4);
    EXPECT_GE(both.cached, 19 + 36 + 5);
    reply_to(stepper, jobs_with(stepper, {b}, 9));
    EXPECT_EQ(stepper.metrics().encoded_images, 2);
  }
}

TEST(Images, AnImageTakesARowForEachCellAndPositionsForItsLongerSide) {
  models::Network network = with_qwen_tower();
  std::vector<float> rotations;
  int end = 0;
  Rig gpu{.on_submit = [&](const Batch& batch) {
    if (!batch.spans.front().source_pages.empty()) return;  // the tower's
    end = batch.spans.front().start + batch.rows();
    rotations = batch.rotations.front();
  }};
  Stepper stepper(network, pretended_gpu(gpu), {.precision = Precision::kFloat32, .prompt_lookup = false});
  reply_to(stepper, jobs_with(stepper, {noise_image(3, 5, 1)}));
  EXPECT_EQ(end, 19 + 15 + 5 + 11);
  std::vector<float> expected;
  network.ropes.front().append(expected, 19 + 5 + 5 + 10, end);
  EXPECT_EQ(rotations, expected);
}

TEST(Images, GuessesAndPreemptionChangeNoReply) {
  const ImageList images = {noise_image(3, 5, 1), noise_image(7, 4, 2)};
  const models::Network network = with_qwen_tower();
  const Tokens expected = unshared_reply(network, images);
  Rig gpu;
  Stepper drafted(network, pretended_gpu(gpu), {Precision::kFloat32},
                  models::build_network(tiny_llama(), {}));
  EXPECT_EQ(reply_to(drafted, jobs_with(drafted, images)).tokens, expected);
  EXPECT_GT(drafted.metrics().drafted_tokens, 0);

  Stepper cramped(network, pretended_gpu(gpu),
                  {.precision = Precision::kFloat32, .cache_bytes = 8 * drafted.metrics().page_bytes});
  cramped.add({random_tokens(60, 5)}, {.max_new_tokens = 190});
  auto jobs = jobs_with(cramped, images);
  jobs.front().length_limit += 150;
  Tokens reply = reply_to(cramped, jobs).tokens;
  EXPECT_GT(cramped.metrics().preemptions, 0);
  Stepper roomy(network, cpu::open({.threads = 1}));
  EXPECT_EQ(reply, reply_to(roomy, jobs).tokens);
}

TEST(Images, APassInPartsEqualsOneInOnePiece) {
  const char* named = std::getenv("PLANCHA_TEST_DEVICE");
  const std::string devices = named != nullptr ? named : "cpu";
  const auto device = open_device(devices.substr(0, devices.find(','))).device;
  for (const auto& [network, image] : {std::pair(with_qwen_tower(), noise_image(7, 11, 1)),
                                       std::pair(with_gemma_tower(), noise_image(6, 6, 1, 3))}) {
    const auto runner = device->load(network.tower->program, Precision::kAuto);
    std::vector<std::vector<float>> results;
    std::vector<size_t> steps;
    for (const int64_t budget : {int64_t(1) << 40, int64_t(1)}) {
      engine::TowerPass pass(*network.tower, *image, budget);
      std::vector<int> pages(pass.pages());
      std::iota(pages.rbegin(), pages.rend(), 0);
      runner->grow_cache(pass.pages());
      for (steps.push_back(0); !pass.done(); ++steps.back()) pass.step(*runner, pages);
      results.push_back(pass.take_results().front());
    }
    EXPECT_EQ(steps[0], network.tower->whole.size());
    EXPECT_GT(steps[1], 2 * network.tower->parted.size());
    // The two ways may round to 16 bits at different places.
    EXPECT_THAT(results[1],
                testing::Pointwise(testing::FloatNear(std::ranges::max(results[0]) / 200), results[0]));
  }
}

TEST(Images, OthersGenerateMeanwhileAndABadImageFailsAlone) {
  Rig gpu;
  Stepper stepper(with_qwen_tower(), pretended_gpu(gpu),
                  {.precision = Precision::kFloat32, .prompt_lookup = false});
  const Stepper::Call& text = stepper.add({random_tokens(5, 1)}, {.max_new_tokens = 60});
  stepper.advance(3);
  auto misplaced = jobs_with(stepper, {noise_image(4, 4, 2)});
  misplaced.front().images.front().places.pop_back();
  const Stepper::Call &bad = stepper.add(std::move(misplaced)),
                      &good = stepper.add(jobs_with(stepper, {noise_image(4, 4, 1)}));
  const size_t before = text.replies.front().tokens.size();
  while (stepper.metrics().encoded_images == 0) stepper.advance();
  EXPECT_GE(text.replies.front().tokens.size(), before + kTowerLayers);
  EXPECT_THAT(bad.error, testing::HasSubstr("15 tokens, but the tower gives it 16 rows"));

  gpu.refuses = [](const Batch& batch) { return batch.spans.front().source_length > 0; };
  const Stepper::Call& refused = stepper.add(jobs_with(stepper, {noise_image(4, 4, 3)}));
  for (const Stepper::Call* call : {&good, &refused, &text}) stepper.finish(*call);
  EXPECT_EQ(refused.error, "the step was refused");
  EXPECT_EQ(text.error + good.error, "");
}

TEST(Images, TheTowerIsLoadedForTheFirstImageAndOnTheCpuIfThereIsNoRoom) {
  const models::Network network = with_qwen_tower();
  const ImageList images = {noise_image(3, 5, 1)};
  for (const bool has_room : {true, false}) {
    Rig gpu;
    Stepper stepper(network, pretended_gpu(gpu));
    reply_to(stepper, jobs_with(stepper, {}));
    EXPECT_EQ(gpu.runners(), 1);
    if (!has_room) gpu.free_memory = 1000;
    EXPECT_EQ(reply_to(stepper, jobs_with(stepper, images)).tokens, unshared_reply(network, images));
    EXPECT_EQ(gpu.runners(), has_room ? 2 : 1);
  }
}

TEST(Images, TheTowerGivesWayToASequenceThatNeedsItsMemory) {
  Rig gpu;
  Stepper stepper(with_qwen_tower(), pretended_gpu(gpu));
  reply_to(stepper, jobs_with(stepper, {noise_image(3, 5, 1)}));
  gpu.runner_pages = 100;
  gpu.most_pages = 2 * gpu.runner_pages + int(stepper.metrics().pages_allocated);
  for (const int seed : {7, 8, 9})
    reply_to(stepper, stepper.jobs({random_tokens(100, seed)}, {.max_new_tokens = 3}));
  EXPECT_EQ(gpu.runners(), 2);  // not for the sake of idle pages
  reply_to(stepper, stepper.jobs({random_tokens(380, 10)}, {.max_new_tokens = 3}));
  EXPECT_EQ(gpu.runners(), 1);
}

}  // namespace
}  // namespace plancha::test
