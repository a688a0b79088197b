// print_image FOLDER FILE...: what a model's processor makes of each image, for test_image_processors.py.
// It prints a line of JSON for each, and writes the patches of all views, row after row, to FILE.patches.
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "media/image_file.h"
#include "media/image_processor.h"

using namespace plancha;
using nlohmann::json;

namespace {

json process(const Checkpoint& folder, const std::string& path) try {
  const media::ImageProcessor processor(*folder.read_config("config.json"),
                                        *media::read_image_processor(folder));
  const Image image = Image::from_file(path);
  const media::ImageSize size = media::image_size(image);
  std::string text;
  for (const auto& [before, rows] : processor.runs(size)) {
    text += before;
    for (int row = 0; row < rows; ++row) text += processor.tokens().row;
  }
  const media::PreparedImage prepared = processor.prepare(image, size);
  std::ofstream file(path + ".patches", std::ios::binary);
  std::vector<float> patch(size_t(3) * prepared.patch * prepared.patch);
  const int rows = prepared.patch_rows(0), columns = prepared.patch_columns(0),
            views = int(prepared.views.size());
  for (int index = 0; index < views * rows * columns; ++index) {
    prepared.write_patch(index / (rows * columns), index / columns % rows, index % columns, patch.data());
    file.write(reinterpret_cast<const char*>(patch.data()), std::ssize(patch) * 4);
  }
  return {{"text", text}, {"shape", {views, rows, columns, 3, prepared.patch, prepared.patch}}};
} catch (const Error& error) {
  return {{"error", error.what()}};
}

}  // namespace

int main(int count, char** arguments) {
  for (int i = 2; i < count; ++i) std::cout << process({.folder = arguments[1]}, arguments[i]) << '\n';
}
