#pragma once

#include "server/body.h"

// Fields of OpenAI's, vLLM's, llama.cpp's and other servers' APIs that would change the answer, and that this
// one does not honour. Each is refused by name, unless it has the value at which it does nothing.
namespace plancha::server {

enum class Fields { kGeneration, kChat, kCompletion, kResponses, kMessages, kOllama, kEncoding };

/// `own` lists those that the caller honours.
void refuse_unsupported(const Field& fields, Fields kind, std::string_view own = "");

/// In a list with spaces between its words.
bool has_word(std::string_view list, std::string_view word);

}  // namespace plancha::server
