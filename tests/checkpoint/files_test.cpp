#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.h"
#include "checkpoint/support.h"
#include "checkpoint/views.h"
#include "models/files.h"

namespace plancha {
namespace {

class Files : public FolderTest {
 protected:
  std::filesystem::path safetensors(const std::string& header, size_t data_bytes) const {
    const uint64_t length = header.size();
    return write("model.safetensors", std::string(reinterpret_cast<const char*>(&length), 8) + header +
                                          std::string(data_bytes, 0));
  }

  std::string small_gguf() const {
    nlohmann::json metadata = {{"general.architecture", "llama"},
                               {"llama.context_length", 8},
                               {"llama.embedding_length", 32},
                               {"llama.block_count", 1},
                               {"llama.feed_forward_length", 32},
                               {"llama.attention.head_count", 16},
                               {"llama.attention.layer_norm_rms_epsilon", 0.1}};
    write_gguf_vocabulary(
        {.model = "llama", .tokens = {"a", "b"}, .scores = {0, 1}, .precompiled_charsmap = "x", .eos = 1},
        metadata);
    Tensors tensors;
    for (const char* name : {"token_embd.weight", "blk.0.attn_k.weight"})
      tensors[name] = convert(random_tensor(name, {2, 32}), Format::kQ8_0);
    write_gguf(folder_ / "tiny.gguf", {Config(metadata, "tiny"), tensors});
    return read("tiny.gguf");
  }
};

TEST_F(Files, SafetensorsComeBackAsWritten) {
  const Tensors tensors = {{"a", convert(random_tensor("a", {3, 5}), Format::kBF16)},
                           {"b", random_tensor("b", {2, 3, 7})}};
  write_safetensors(folder_ / "w.safetensors", tensors);
  const Tensors back = read_safetensors(folder_ / "w.safetensors");
  ASSERT_EQ(back.size(), 2U);
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(back.at(name).shape, tensor.shape);
    EXPECT_EQ(back.at(name).to_floats(), tensor.to_floats());
  }
}

TEST_F(Files, WeightsCutWhileTheyAreReadAreAnError) {
  const Tensor matrix = random_tensor("w", {70, 90});
  write_safetensors(folder_ / "w.safetensors", {{"w", matrix}});
  const Tensor stored = read_safetensors(folder_ / "w.safetensors").at("w");
  EXPECT_EQ(slice_rows(transpose(stored), 7, 50).to_floats(),
            slice_rows(transpose(matrix), 7, 50).to_floats());
  std::filesystem::resize_file(folder_ / "w.safetensors", 100);
  EXPECT_THAT([&] { stored.to_floats(); }, fails_with("w.safetensors has changed"));
  EXPECT_THAT([&] { transpose(stored).to_floats(); }, fails_with("w.safetensors has changed"));
}

TEST_F(Files, DamagedSafetensorsNameTheCause) {
  const auto entry = [](const std::string& name, const std::string& dtype, const std::string& shape,
                        const std::string& range) {
    return "\"" + name + R"(": {"dtype": ")" + dtype + R"(", "shape": [)" + shape +
           R"(], "data_offsets": [)" + range + "]}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("w", "F32", "8", "0, 32"), "cut short"},
      {entry("w", "F32", "4294967296, 4294967296", "0, 0"), "impossible shape"},
      {entry("w", "F32", "-2, -2", "0, 16"), "impossible shape"},
      {entry("w", "F32", "2", "0, 16"), "contradicts"},
      {entry("w", "F32", "2", "8, 0"), "not a range"},
      {entry("w", "F32", "2", "9223372036854775000, 9223372036854775008"), "model.safetensors"},
      {entry("w", "F32", "2", "0, 8") + "," + entry("x", "F32", "2", "4, 12"), "overlaps"},
      {entry("w", "F8_E5M2", "2", "0, 2"), "F8_E5M2"},
      {entry("a.qweight", "I32", "2", "0, 8"), "I32"}};
  for (const auto& [header, cause] : cases) {
    const auto path = safetensors("{" + header + "}", 16);
    EXPECT_THAT([&] { read_safetensors(path); }, fails_with(cause)) << header;
  }
  EXPECT_TRUE(
      read_safetensors(safetensors("{" + entry("position_ids", "I64", "2", "0, 16") + "}", 16)).empty());
  EXPECT_THAT([&] { read_safetensors(write("x", "version https://git-lfs.github.com/spec/v1\n")); },
              fails_with("Git LFS"));
  EXPECT_THAT([&] { read_safetensors(write("x", "")); }, fails_with("not a safetensors file"));
}

TEST_F(Files, AGgufFileCutAnywhereIsRefused) {
  const std::string whole = small_gguf();
  EXPECT_EQ(models::read_model(folder_ / "tiny.gguf").tensors.size(), 2U);
  constexpr size_t kPadding = 28;  // after the last tensor's 68 bytes
  for (size_t length = 0; length < whole.size() - kPadding; ++length)
    ASSERT_THAT([&] { open_checkpoint(write("cut.gguf", whole.substr(0, length))); }, fails_with("cut.gguf"))
        << length;
}

TEST_F(Files, AGgufFileWithAnyByteChangedOpensOrIsRefused) {
  const std::string whole = small_gguf();
  int refused = 0;
  for (size_t at = 0; at < whole.size(); ++at)
    for (const char value : {'\0', '\x7f', '\xff'}) {
      std::string changed = whole;
      changed[at] = value;
      try {
        for (const auto& [name, tensor] : models::read_model(write("changed.gguf", changed)).tensors)
          tensor.to_floats();
      } catch (const Error&) {
        ++refused;
      }
    }
  EXPECT_GT(refused, 0);
}

TEST_F(Files, NoNameLeavesTheFolder) {
  write("config.json", "{}");
  for (const std::string name : {"../w.safetensors", "/w.safetensors", "a/../../w.safetensors"}) {
    write("model.safetensors.index.json", R"({"weight_map": {"w": ")" + name + "\"}}");
    EXPECT_THAT([&] { open_checkpoint(folder_); }, fails_with("leads out"));
    EXPECT_THAT([&] { open_checkpoint(folder_, {.weights = false}).read_file(name); },
                fails_with("leads out"));
  }
}

TEST_F(Files, WeightsThatWeCannotReadSayWhatToDo) {
  write("config.json", "{}");
  write("pytorch_model.bin", "");
  EXPECT_THAT([&] { open_checkpoint(folder_); }, fails_with("optimum-grilly-export"));
  write("config.json", R"({"quantization_config": {"quant_method": "hqq"}})");
  EXPECT_THAT([&] { open_checkpoint(folder_); }, fails_with("hqq"));
}

}  // namespace
}  // namespace plancha
