#pragma once

#include <string_view>

#include "plancha/types.h"

// What is done to embeddings once they have been computed.
namespace plancha {

/// To unit length.
void normalize_rows(Matrix& vectors);
void keep_columns(Matrix& vectors, int columns);

/// Throws for what EncodeOptions::precision cannot be.
void check_precision(std::string_view precision);
void reduce_precision(Matrix& vectors, std::string_view precision);

}  // namespace plancha
