#include "backends/gpu/weights.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "plancha/error.h"

namespace plancha::gpu {
namespace {

Program one_linear(const Tensor& matrix) {
  return {.weights = {matrix}, .plans = {{.ops = {Linear{.segments = {{0}}}}}}};
}

TEST(Layout, StaysNearTheFilesSize) {
  for (int index = 0; index < kFormatCount; ++index) {
    const auto format = Format(index);
    // TQ1_0's digits have 1.6 bits in the file, and 1.75 on the device.
    const double limit = format == Format::kTQ1_0 ? 1.08 : 1.04;
    for (const int width : {256, 4096, 14336}) {
      const double ratio = double(Layout(format, width).bytes(2)) / double(stored_bytes(format, width) * 16);
      EXPECT_GE(ratio, 1) << info(format).name;
      EXPECT_LE(ratio, limit) << info(format).name;
    }
  }
}

TEST(Weights, AMatrixPastTheLargestAllocationIsSplitByRows) {
  constexpr int64_t kLimit = 128 << 20;
  constexpr Address kApart = Address(1) << 32;
  const Tensor table{"table", Format::kF16, {151936, 896}};  // 272 MB
  const Program program = one_linear(table);
  std::vector<int64_t> blocks;
  Weights weights(program, Precision::kAuto, kLimit, [&](int64_t bytes, Place) {
    EXPECT_LE(bytes, kLimit);
    blocks.push_back(bytes);
    return (blocks.size() - 1) * kApart;
  });
  EXPECT_EQ(blocks.size(), 3U);

  int columns = 0;
  for (const auto& [matrix, bias] : weights.table(0)) {
    EXPECT_EQ(matrix.first_column, columns);
    columns += matrix.columns;
  }
  EXPECT_EQ(columns, table.rows());

  std::vector<std::pair<Address, int64_t>> pieces;
  for (const Parcel& parcel : weights.take_parcels()) {
    EXPECT_LE(parcel.bytes(), Weights::kParcelBytes);
    for (const Parcel::Piece& piece : parcel.pieces) pieces.emplace_back(piece.target, piece.bytes);
  }
  std::ranges::sort(pieces);
  Address end = 0;
  int64_t sent = 0;
  for (const auto& [target, bytes] : pieces) {
    ASSERT_GE(target, end);
    ASSERT_LE(int64_t(target % kApart) + bytes, blocks.at(target / kApart));
    end = target + bytes, sent += bytes;
  }
  EXPECT_EQ(sent, table.bytes());
}

TEST(Weights, AFloatTooLargeFor16BitsIsAnErrorOnlyWhenNarrowed) {
  const Program program = one_linear(make_tensor("huge", {1, 8}, std::vector<float>(8, 1e5F)));
  const auto pack = [&](Precision precision) {
    const Parcel parcel =
        Weights(program, precision, 1 << 20, [](int64_t, Place) { return 0; }).take_parcels()[0];
    parcel.write(std::vector<std::byte>(parcel.bytes()).data());
  };
  EXPECT_THROW(pack(Precision::kAuto), Error);
  EXPECT_NO_THROW(pack(Precision::kFloat32));
}

}  // namespace
}  // namespace plancha::gpu
