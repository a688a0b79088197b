#pragma once

#include "media/prepared_image.h"
#include "models/network.h"

// Vision towers: programs of their own, which turn an image into rows that stand in for a decoder's tokens.
namespace plancha::models {

/// A tower has a row for each patch, and gives a row for each *cell*, which is a square of patches.
struct Tower {
  /// Consecutive ops, as a plan. Values pass between stages through the host, under the tower's own numbers.
  struct Stage {
    int plan = 0;
    bool windows = false;  // its spans are windows, not whole views
    bool merges = false;   // it has an output for each cell
    std::vector<Value> inputs, outputs;
    std::vector<Value> wanted;  // the outputs, as its plan numbers them
  };
  Program program;
  /// Two ways to run it. The first has as few stages as there can be, each one step. The second is cut on
  /// both sides of each attention, so that a stage can take its rows in any number of steps.
  std::vector<Stage> whole, parted;
  Value pixels = 0;
  /// The rows for the decoder, then what is added to them after each of its first layers.
  std::vector<Value> results;
  int layers = 0;
  int64_t row_products = 0;  // of a patch with the matrices
  int64_t key_products = 0;  // of a patch with each other one, in all the layers without windows

  int patch = 0;   // a side, in pixels
  int cell = 1;    // a side, in patches
  int window = 0;  // a side, in cells; 0 for none

  /// How a patch finds its rows in a learned table of positions.
  enum class Lookup {
    kNone,
    kBuckets,   // its token is the entry of a square table that it falls in
    kBilinear,  // its token is the first of four entries, and `shares` has their weights
    kAxes,      // its position is its column's entry, and its token type is its row's
  } lookup = Lookup::kNone;
  int side = 0;  // of that table
  std::array<Value, 4> shares{};
  /// Of the rotary pairs: the first half turn with a patch's row, and the rest with its column.
  std::vector<float> frequencies;

  // How the decoder takes the rows.
  Stack::Given taker;                  // with a further input for each further result
  std::optional<int32_t> placeholder;  // the token that its other tables are to look up for them
  bool blocks = false;                 // the rows of a view see each other
  /// For each of its rotary pairs: 0 if it turns with an image's own position, 1 if with that plus a cell's
  /// row, and 2 if plus its column. Empty if cells are numbered as tokens are.
  std::vector<int> axes;

  int cell_rows(const media::PreparedImage& image, int view) const { return image.patch_rows(view) / cell; }
  int cell_columns(const media::PreparedImage& image, int view) const {
    return image.patch_columns(view) / cell;
  }
};

/// The tower of a folder, or of a GGUF file's mmproj, under Hugging Face's names. Throws if there is none.
Checkpoint vision_model(const Checkpoint& checkpoint);
/// Sets Network::tower from that, and adds the decoder's plan that takes its rows. If it throws, the network
/// is as it was.
void add_tower(Network& network, const Checkpoint& vision);

/// An image as a tower's rows: view after view, window after window, and cell after cell.
struct TowerInput {
  std::map<Value, std::vector<float>> values;
  std::vector<int32_t> tokens, positions, token_types;
  std::vector<float> rotations;
  std::vector<int> view_ends, window_ends;  // in rows
  std::vector<int> cells;                   // the results' row for each cell, in raster order
};

/// Throws unless the tower can read the image, and gives a row for each of its places.
void check_image(const Tower& tower, const media::PlacedImage& placed);
TowerInput tower_input(const Tower& tower, const media::PreparedImage& image);

}  // namespace plancha::models
