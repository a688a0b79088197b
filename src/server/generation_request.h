#pragma once

#include "plancha/llm.h"
#include "server/body.h"

// OpenAI's requests for text, in the engine's terms.
namespace plancha::server {

constexpr int kMaxChoices = 128;

GenerateOptions chat_options(const Body& body);
GenerateOptions completion_options(const Body& body);
Conversation read_conversation(const Body& body, const LLM& llm);

}  // namespace plancha::server
