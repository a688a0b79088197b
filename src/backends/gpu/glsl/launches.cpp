#include "backends/gpu/glsl/launches.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "base/arithmetic.h"
#include "base/strings.h"

namespace plancha::glsl {
namespace {

constexpr int kMatvecTokens = 4;

struct Tile {
  int threads, rows, tokens, row_workers, depth;
  int resident;  // workgroups that a core holds at once
  double speed;  // relative, with every core full
};

// clang-format off
constexpr Tile kFragmentTiles[] = {
    {128, 64, 8, 4, 4, 8, 1},       {128, 64, 16, 4, 4, 4, 0.8},
    {128, 64, 32, 4, 4, 4, 0.68},   {256, 128, 32, 8, 4, 2, 0.7},
    {128, 64, 64, 4, 2, 3, 0.82},   {128, 128, 64, 4, 2, 2, 1},
};
constexpr Tile kMatrixTiles[] = {  // for subgroups of 32
    {128, 64, 16, 4, 2, 6, 1},      {128, 128, 16, 4, 2, 4, 0.9},
    {128, 64, 32, 4, 2, 4, 0.85},   {128, 128, 32, 4, 2, 4, 1},
    {128, 64, 64, 2, 2, 4, 1.1},    {128, 128, 64, 2, 2, 3, 1.3},   {256, 128, 64, 4, 2, 2, 1.1},
    {128, 128, 128, 2, 2, 2, 1.85}, {128, 128, 128, 2, 1, 2, 1.65}, {256, 128, 128, 4, 2, 1, 1.3},
};
constexpr Tile kFloatTiles[] = {
    {128, 64, 16, 32, 0, 6, 0.9}, {128, 128, 16, 32, 0, 4, 1},
    {128, 64, 32, 16, 0, 4, 0.9}, {128, 128, 32, 32, 0, 4, 1},
    {128, 64, 64, 16, 0, 4, 0.8}, {128, 128, 64, 16, 0, 3, 0.95}, {256, 128, 128, 16, 0, 2, 1},
};
// clang-format on

// A software driver takes seconds to compile a large tile, and gains nothing from it.
bool is_software(const Limits& device) { return device.kind == DeviceKind::kSoftwareGpu; }

int token_class(int tokens) { return int(std::bit_ceil(unsigned(tokens))); }

std::vector<Launch> matvec_candidates(const Limits& device, const Problem& problem) {
  const gpu::Layout& layout = problem.matrix.layout;
  const int tokens = problem.experts ? 1 : std::min(problem.tokens, kMatvecTokens);
  const int step = problem.matrix.gated ? 16 : 8, copies = problem.experts ? problem.tokens : 1;
  const int fewest_threads = std::max({128 / problem.slots, device.subgroup, 32});
  // One large workgroup a core stages the input least often. It pays where cores hold many threads.
  struct Shape {
    int threads, per_core, depth;
  };
  std::vector<Shape> shapes = {{256, 4, 2}, {1024, 1, 2}, {1024, 1, 4}, {512, 2, 2},
                               {512, 1, 4}, {256, 4, 4},  {128, 8, 2}};
  if (is_software(device)) shapes = {{128, 4, 1}, {256, 2, 2}};
  if (device.quirks.known_fragments) std::swap(shapes[0], shapes[1]);
  // These items are soon used, or small, so it takes more of them to keep memory busy.
  const int bits = info(layout.format).bits;
  const bool is_small = int(layout.format) >= kCommonFormatCount && (bits < 4 || grid_of(layout.format));
  const int loads = bits == 16 || is_small ? 2 : 1;
  std::vector<Launch> found;
  for (const auto& [wanted_threads, per_core, depth] : shapes) {
    int threads = std::min(wanted_threads, device.threads);  // for each slot
    if (problem.slots > 1)
      threads = std::max({int(std::bit_floor(unsigned(threads / problem.slots))), device.subgroup, 32});
    const int most_rows = threads / tokens / 8 * step;  // a thread an output
    const int waves = ceil_div(problem.all_rows * copies, most_rows * device.cores * per_core);
    const int workgroups = std::max(waves * device.cores * per_core / copies, 1);
    const int rows = std::min(round_up(ceil_div(problem.all_rows, workgroups), step), most_rows);
    while (threads / 2 >= fewest_threads && threads / 32 > rows / 8 * layout.tiles() &&
           threads / 2 >= rows * tokens)
      threads /= 2;
    found.push_back({threads * problem.slots, rows, tokens, 0, depth * loads, 1});
  }
  return found;
}

int shared_bytes(Method method, const Launch& launch) {
  if (method == Method::kFloats) return (launch.rows + launch.tokens + 2) * 128;
  if (method == Method::kInt8) return (launch.rows + launch.tokens + 8) * 96;
  if (method == Method::kFragments) return launch.tokens * launch.depth * 128;
  return (launch.rows + launch.tokens) * 80 * launch.depth;
}

// Those that have work. Over a stack, an expert's last is half full.
int busy_token_tiles(const Problem& problem, int tile_tokens) {
  const int tokens = token_class(problem.tokens);
  if (!problem.experts) return ceil_div(tokens, tile_tokens);
  const int experts = int(std::ceil(experts_read(problem.experts, tokens)));
  return std::max(experts, tokens / tile_tokens + experts / 2);
}

// In arbitrary units: full waves of workgroups, a thinner last one, and the exchange of split sums.
double estimate(const Limits& device, const Problem& problem, const Tile& tile, int splits) {
  const int chunks = ceil_div(problem.matrix.layout.width, 128);
  const int workgroups =
      ceil_div(problem.all_rows, tile.rows) * busy_token_tiles(problem, tile.tokens) * splits;
  const int per_core = ceil_div(workgroups, device.cores), last = (per_core - 1) % tile.resident + 1;
  const double idle = tile.tokens <= 32 ? 0.75 : 0.4;  // what an empty place costs
  const double load = per_core - last + idle * tile.resident + (1 - idle) * last;
  const double ends = 6.0 / tile.resident;  // in chunks; other workgroups fill the time
  const double exchange = splits == 1 ? 0 : 1 + (1 + splits) * tile.tokens / 48.0;
  return load * tile.rows * std::max(tile.tokens, 32) * (ceil_div(chunks, splits) + ends + exchange) /
         tile.speed;
}

std::vector<Launch> matmul_candidates(const Limits& device, const Problem& problem) {
  const std::span<const Tile> tiles =
      problem.method == Method::kFragments ? std::span<const Tile>(kFragmentTiles)
      : problem.method == Method::kMatrix  ? std::span<const Tile>(kMatrixTiles)
                                           : std::span<const Tile>(kFloatTiles);
  // Experts get uneven numbers of rows, and one that needs a second tile is decoded twice.
  const int tokens =
      problem.experts ? ceil_div(2 * token_class(problem.tokens), problem.experts) : problem.tokens;
  const int widest = std::max(token_class(tokens), tiles[0].tokens);
  const int chunks = ceil_div(problem.matrix.layout.width, 128);
  std::vector<std::pair<double, Launch>> ranked;
  for (const Tile& tile : tiles) {
    Launch launch{tile.threads, tile.rows, tile.tokens, tile.row_workers, tile.depth, 1};
    if (problem.method == Method::kMatrix) launch.threads = tile.threads * device.subgroup / 32;
    if (tile.tokens > widest || launch.threads > device.threads || launch.threads < 32 ||
        launch.threads / 32 > launch.rows / 8 || pass_tokens(device, problem.method, launch) == 0 ||
        launch.rows * launch.tokens / launch.threads > (device.subgroup >= 32 ? 128 : 64) ||
        (is_software(device) && tile.rows * tile.tokens > 1024))
      continue;
    const int tile_count = ceil_div(problem.all_rows, tile.rows) * problem.token_tiles(tile.tokens);
    for (const int splits : {1, 2, 3, 4, 6, 8, 12, 16}) {
      if (splits > 1 && (splits > chunks / 2 || tile_count * splits > 2 * device.cores * tile.resident))
        break;
      launch.splits = splits;
      const double narrow = tile.tokens < std::min(widest, 64) ? 1.1 : 1;  // it reads the weights again
      ranked.emplace_back(estimate(device, problem, tile, splits) * narrow, launch);
    }
  }
  if (problem.experts && !ranked.empty()) {  // one size of tile, so that an op's products share their sort
    const int size = ranked.back().second.tokens;
    std::erase_if(ranked, [&](const auto& it) { return it.second.tokens != size; });
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](auto& a, auto& b) { return a.first < b.first; });
  std::vector<Launch> found;
  for (const auto& [time, launch] : ranked)
    if (time < 2 * ranked[0].first) found.push_back(launch);
  return found;
}

}  // namespace

double experts_read(int experts, double choices) {
  return experts * (1 - std::pow(1 - 1.0 / experts, choices));
}

int Problem::token_tiles(int tile_tokens) const {
  if (!experts) return ceil_div(tokens, tile_tokens);
  return (tokens + std::min(experts, tokens) * (tile_tokens - 1)) / tile_tokens;
}

int padded_tokens(int tokens) { return round_up(tokens, std::clamp(token_class(tokens), 16, 128)); }

int pass_tokens(const Limits& device, Method method, const Launch& launch, int table_bytes) {
  const int staged = shared_bytes(method, launch), room = device.shared_bytes - table_bytes - staged - 512;
  if (method == Method::kMatrix)  // its sums leave where the operands were
    return room < 0 ? 0
                    : std::clamp<int>(std::bit_floor(unsigned(staged / (4 * launch.rows + 16))),
                                      device.matrix_shape[1], std::min(launch.tokens, 32));
  const int tokens =
      std::min({launch.tokens, is_software(device) ? 8 : 4096 / launch.rows, room / (4 * launch.rows + 16)});
  return tokens < 8 ? 0 : int(std::bit_floor(unsigned(tokens)));
}

std::string Problem::name() const {
  const std::string stack = experts ? formatted("{}of{}/", slots, experts) : "";
  return formatted("{}/{}/{}{}x{}{}/{}",
                   std::array{"matvec", "floats", "int8", "matrix", "fragments"}[int(method)],
                   info(matrix.layout.format).name, stack, all_rows, matrix.layout.width,
                   matrix.gated ? "g" : "", method == Method::kMatvec ? tokens : token_class(tokens));
}

std::vector<Launch> candidates(const Limits& device, const Problem& problem) {
  return problem.method == Method::kMatvec ? matvec_candidates(device, problem)
                                           : matmul_candidates(device, problem);
}

}  // namespace plancha::glsl
