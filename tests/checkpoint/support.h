#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "checkpoint/tensor.h"
#include "plancha/error.h"

namespace plancha {

inline auto fails_with(const std::string& words) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(words));
}

inline Tensor random_tensor(const std::string& name, const std::vector<int64_t>& shape) {
  std::vector<float> values(Tensor{.shape = shape}.rows() * shape.back());
  std::mt19937 generator(values.size());
  std::normal_distribution<float> normal(0, 0.02F);
  for (float& value : values) value = normal(generator);
  return make_tensor(name, shape, values);
}

/// A test with a folder of its own.
class FolderTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path write(const std::string& name, std::string_view content) const {
    std::ofstream(folder_ / name, std::ios::binary) << content;
    return folder_ / name;
  }
  std::string read(const std::string& name) const {
    std::ostringstream content;
    content << std::ifstream(folder_ / name, std::ios::binary).rdbuf();
    return content.str();
  }

  const std::filesystem::path folder_ =
      testing::TempDir() + "plancha-" + std::to_string(std::random_device()());
};

}  // namespace plancha
