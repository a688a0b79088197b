#pragma once

#include "plancha/encoders.h"
#include "plancha/files.h"
#include "plancha/kernel.h"
#include "plancha/llm.h"
#include "plancha/speech.h"

// The C++ API's structs from the C API's JSON. Null text leaves the defaults.
namespace plancha::c {

/// `task` is null unless the options may name one.
LoadOptions read_load_options(const char* json, Task* task);
/// `extras` is null unless the JSON may hold those too.
GenerateOptions read_generate_options(const char* json, GenerateExtras* extras = nullptr);
/// `options` is null unless the JSON may hold generation options too.
Conversation read_conversation(const char* messages, const char* json, GenerateOptions* options);
EncodeOptions read_encode_options(const char* json);
RerankOptions read_rerank_options(const char* json);
TranscribeOptions read_transcribe_options(const char* json);
ExportOptions read_export_options(const char* json);
/// Embeddings are named among `arrays`.
std::vector<Input> read_inputs(const char* json, std::span<const Array> arrays);
CustomKernel read_kernel(const char* json);

}  // namespace plancha::c
