#pragma once

#include <functional>
#include <map>

#include "backends/device.h"
#include "backends/gpu/layout.h"

namespace plancha::gpu {

using Address = uint64_t;

enum class Place {
  kDevice,
  kHost,      // which the device can reach
  kArrivals,  // the device's, which a Memory::copier writes
};

/// A matrix that stays in host memory may come to the GPU for long steps, in a numbered *load* with its
/// neighbours. These stand in place of that number.
constexpr int kOnDevice = -2, kNeverStreamed = -1;
/// That of an op's matrices, given each weight's, or none if all are on the device.
int load_of(const Op& op, std::span<const int> loads);

/// What one dispatch multiplies by: segments of one format joined, or a range of their rows if they are more
/// than one allocation holds. If `gated`, groups alternate between the two segments.
struct Matrix {
  Layout layout;
  bool gated;
  int groups;                 // an even number
  int first_column, columns;  // of the op's output
  Address address = 0;

  uint32_t items() const { return uint32_t(groups) * kGroupRows * layout.row_items; }
  int64_t table_bytes() const { return grid_of(layout.format).table_bytes(); }
  int64_t bytes() const { return layout.bytes(groups) + table_bytes(); }
};

struct Product {
  Matrix matrix;
  Address bias = 0;  // a float for each of the matrix's rows
};

/// A matrix for each expert, in one allocation. `matrix` and `bias` are the first expert's.
struct Stack : Product {
  int count = 0;
  int64_t stride = 0;  // bytes from one expert's matrix to the next; their biases have no gaps
};

/// Bytes for the device, in pieces that each go to a place of their own.
struct Parcel {
  struct Piece {
    int64_t offset, bytes;
    Address target;
  };
  std::vector<Piece> pieces;
  std::function<void(std::byte*)> write;

  int64_t bytes() const { return pieces.back().offset + pieces.back().bytes; }
};

/// Where a program's weights lie on a GPU, and the parcels that put them there.
class Weights {
 public:
  static constexpr int64_t kParcelBytes = 4 << 20;

  /// A matrix or a stack that no parcel writes. Its place serves every load in turn.
  struct Streamed {
    int load;
    Matrix matrix;
    std::vector<Weight> segments;
    int experts;
    int64_t stride;
  };

  /// Calls `allocate` for a few blocks of at most `largest_block` bytes.
  Weights(const Program& program, Precision precision, int64_t largest_block,
          const std::function<Address(int64_t, Place)>& allocate, std::span<const int> loads = {});

  const std::vector<Streamed>& streamed() const { return streamed_; }
  /// They read the program's tensors when they are written, and keep them alive until then.
  std::vector<Parcel> take_parcels() { return std::move(parcels_); }

  /// Gate and up come one after the other, each over all the columns, if their formats differ.
  std::vector<Product> products(const Linear& op) const;
  std::vector<Product> table(Weight weight) const { return products({.segments = {{weight}}}); }
  /// One stack, which is gated if the op is; or gate and then up, if their formats differ.
  std::vector<Stack> hidden_stacks(const Experts& op) const { return stacks(hidden_linear(op), op.count); }
  Stack down_stack(const Experts& op) const { return stacks(down_linear(op), op.count)[0]; }
  /// As floats; 0 for none.
  Address vector(std::optional<Weight> weight) const { return weight ? vectors_.at(*weight) : 0; }
  int width(Weight weight) const { return int(shapes_[weight].columns); }
  int rows(Weight weight) const { return int(shapes_[weight].rows); }

 private:
  struct Shape {
    Format format;  // on the device
    int64_t rows, columns;
  };
  /// Neighbouring segments that share a matrix.
  struct Join {
    std::vector<Weight> matrices;
    bool gated;
    auto operator<=>(const Join&) const = default;
  };
  using Biases = std::pair<Join, std::vector<Weight>>;  // -1 for a segment with none
  /// Something that needs an address before it can be packed.
  struct Claim {
    int64_t bytes;
    std::function<void(Address)> place;
    Place memory = Place::kDevice;
  };

  std::vector<Biases> joins(const Linear& op) const;
  static Linear hidden_linear(const Experts& op);
  static Linear down_linear(const Experts& op);
  std::vector<Stack> stacks(const Linear& op, int experts) const;
  void claim(const Program& program, const Op& op);
  /// `experts` is 0 for plain matrices.
  void claim_linear(const Program& program, const Linear& op, int experts = 0);
  void claim_matrix(const Program& program, const Join& join);
  void claim_stack(const Program& program, const Join& join, int experts);
  void claim_floats(std::vector<float> values, Address& address);
  /// Returns false if the matrix is the device's own.
  bool claim_streamed(Matrix& matrix, const Join& join, int experts);
  void place_streamed(const std::function<Address(int64_t, Place)>& allocate);

  int64_t largest_block_;
  std::vector<Shape> shapes_;
  std::map<Join, std::vector<Matrix>> matrices_;
  std::map<Biases, Address> biases_;
  std::map<Weight, Address> vectors_;
  std::vector<Claim> claims_;
  std::vector<Parcel> parcels_;
  std::vector<int> loads_;
  std::vector<Streamed> streamed_;
  std::vector<Matrix*> unplaced_;  // one for each of those
};

}  // namespace plancha::gpu
