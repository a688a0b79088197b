// Orders an image's patches for a tower, and makes their positions.
#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel.h"
#include "models/tower.h"

namespace plancha::models {
namespace {

struct Patch {
  int view, row, column;
};

// Adds a view's patches in the tower's order, and notes where its windows end and its cells are.
void order_patches(std::vector<Patch>& patches, TowerInput& input, const Tower& tower,
                   const media::PreparedImage& image, int view) {
  const int rows = tower.cell_rows(image, view), columns = tower.cell_columns(image, view), cell = tower.cell;
  const int window = tower.window > 0 ? tower.window : std::max(rows, columns);
  const auto first = int(input.cells.size());
  input.cells.resize(first + rows * columns);
  const auto add_cell = [&](int row, int column) {
    input.cells[first + row * columns + column] = int(patches.size()) / (cell * cell);
    for (int i = 0; i < cell * cell; ++i)
      patches.push_back({view, row * cell + i / cell, column * cell + i % cell});
  };
  for (int top = 0; top < rows; top += window) {
    for (int left = 0; left < columns; left += window) {
      for (int row = top; row < std::min(top + window, rows); ++row)
        for (int column = left; column < std::min(left + window, columns); ++column) add_cell(row, column);
      input.window_ends.push_back(int(patches.size()));
    }
  }
  input.view_ends.push_back(int(patches.size()));
}

// The first of two entries, and the share of the second. The corners of both grids coincide.
std::pair<int, float> between_entries(int index, int count, int side) {
  const float place = float(index) * float(side - 1) / float(std::max(count - 1, 1));
  const int low = std::min(int(place), side - 2);
  return {low, place - float(low)};
}

void look_up(TowerInput& input, const Tower& tower, const media::PreparedImage& image, Patch patch) {
  const int rows = image.patch_rows(patch.view), columns = image.patch_columns(patch.view), side = tower.side;
  int32_t token = 0;
  if (tower.lookup == Tower::Lookup::kBuckets) {
    token = patch.row * side / rows * side + patch.column * side / columns;
  } else if (tower.lookup == Tower::Lookup::kBilinear) {
    const auto [top, down] = between_entries(patch.row, rows, side);
    const auto [left, right] = between_entries(patch.column, columns, side);
    token = top * side + left;
    for (int corner = 0; corner < 4; ++corner)
      input.values[tower.shares[corner]].push_back((corner / 2 == 1 ? down : 1 - down) *
                                                   (corner % 2 == 1 ? right : 1 - right));
  } else if (tower.lookup == Tower::Lookup::kAxes) {
    input.positions.push_back(patch.column);
    input.token_types.push_back(side + patch.row);
  }
  input.tokens.push_back(token);
}

std::vector<float> patch_rotations(std::span<const float> frequencies, std::span<const Patch> patches) {
  const size_t pairs = frequencies.size(), half = pairs / 2;
  std::vector<std::vector<float>> diagonal;  // the rotations of a patch whose row and column are equal
  std::vector<float> rotations;
  rotations.reserve(2 * pairs * patches.size());
  for (const Patch& patch : patches) {
    while (std::ssize(diagonal) <= std::max(patch.row, patch.column)) {
      const auto position = float(diagonal.size());
      std::vector<float>& row = diagonal.emplace_back();
      for (const float frequency : frequencies) row.push_back(std::cos(position * frequency));
      for (const float frequency : frequencies) row.push_back(std::sin(position * frequency));
    }
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      const float* from = diagonal[quarter % 2 == 0 ? patch.row : patch.column].data() + quarter * half;
      rotations.insert(rotations.end(), from, from + half);
    }
  }
  return rotations;
}

}  // namespace

void check_image(const Tower& tower, const media::PlacedImage& placed) {
  const media::PreparedImage& image = *placed.image;
  if (image.patch != tower.patch)
    fail(ErrorKind::kBadFile, "the image processor makes patches of {} pixels, but the tower reads {}",
         image.patch, tower.patch);
  int64_t cells = 0;
  for (int view = 0; view < std::ssize(image.views); ++view) {
    const int rows = image.patch_rows(view), columns = image.patch_columns(view);
    if (std::min(rows, columns) == 0 || rows % tower.cell != 0 || columns % tower.cell != 0 ||
        (tower.lookup == Tower::Lookup::kAxes && std::max(rows, columns) > tower.side))
      fail(ErrorKind::kInvalidArgument, "the tower cannot read an image of {} by {} patches", columns, rows);
    cells += int64_t(tower.cell_rows(image, view)) * tower.cell_columns(image, view);
  }
  if (cells == 0 || cells != std::ssize(placed.places))
    fail(ErrorKind::kBadFile, "the image processor gives an image {} tokens, but the tower gives it {} rows",
         placed.places.size(), cells);
}

TowerInput tower_input(const Tower& tower, const media::PreparedImage& image) {
  constexpr int64_t kTaskPatches = 1024;
  TowerInput input;
  std::vector<Patch> patches;
  for (int view = 0; view < std::ssize(image.views); ++view)
    order_patches(patches, input, tower, image, view);
  for (const Patch patch : patches) look_up(input, tower, image, patch);
  if (!tower.frequencies.empty()) input.rotations = patch_rotations(tower.frequencies, patches);

  const int64_t width = int64_t(3) * tower.patch * tower.patch, count = std::ssize(patches);
  std::vector<float>& pixels = input.values[tower.pixels];
  pixels.resize(count * width);
  parallel_for(ceil_div(count, kTaskPatches), [&](int64_t task) {
    for (int64_t i = task * kTaskPatches; i < std::min((task + 1) * kTaskPatches, count); ++i)
      image.write_patch(patches[i].view, patches[i].row, patches[i].column, &pixels[i * width]);
  });
  return input;
}

}  // namespace plancha::models
