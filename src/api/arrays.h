#pragma once

#include "checkpoint/storage.h"
#include "plancha/types.h"

// Between the public types and the checkpoint's.
namespace plancha {

/// "float32", "float16" or "bfloat16".
Format parse_float_format(std::string_view dtype);

/// Checked views of the caller's memory, which must outlive them.
Tensors borrow_arrays(std::span<const Array> arrays);

FileProgress file_progress(const ProgressCallback& progress);

}  // namespace plancha
