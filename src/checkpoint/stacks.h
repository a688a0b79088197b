#pragma once

#include "checkpoint/tensor.h"

// Views that put matrices together and take them apart. A stack is [count, rows, columns]: a matrix for each
// expert. As with views.h, nothing is read or copied until a back end asks for rows.
namespace plancha {

/// With all its rows, whatever its rank.
Tensor as_matrix(Tensor tensor);

/// A matrix that takes `rounds` turns at the parts, each time with an equal run of each one's rows. It comes
/// as F32 if their formats differ, but unweave() gives them back as they were.
Tensor weave(const std::vector<Tensor>& parts, int64_t rounds);
/// The parts of a tensor whose rows come in rounds of these runs, as matrices.
std::vector<Tensor> unweave(const Tensor& tensor, const std::vector<int64_t>& runs);

/// Of matrices that have one shape.
Tensor stack_matrices(const std::vector<Tensor>& matrices);
std::vector<Tensor> unstack_matrices(const Tensor& stack);

/// As transpose(), for each matrix of a stack.
Tensor transpose_each(const Tensor& stack);

/// With its last two dimensions as one.
Tensor join_last_dimensions(const Tensor& tensor);

}  // namespace plancha
