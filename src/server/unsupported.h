#pragma once

#include "server/body.h"

// Fields of OpenAI's, vLLM's, llama.cpp's and other servers' APIs that would change the answer, and that this
// one does not honour. Each is refused by name, unless it has the value at which it does nothing.
namespace plancha::server {

void refuse_unsupported_in_chat(const Body& body);
void refuse_unsupported_in_completion(const Body& body);
void refuse_unsupported_in_encoding(const Body& body);

}  // namespace plancha::server
