#pragma once

#include "base/strings.h"
#include "server/generation.h"
#include "server/response_store.h"

// What a request to OpenAI's /v1/responses says.
namespace plancha::server {

/// A tool as the client knows it. The model knows only functions, each by one name.
struct ClientTool {
  std::string name, group;  // its namespace, if it has one
  bool free_form = false;   // takes a text, which the model gives as the argument "input"
};

struct ResponsesInput {
  ResponsesInput(const Call& call, const Body& body, const LLM& llm);

  Transcript transcript;
  std::map<std::string, ClientTool> tools;  // by the model's names
  Conversation conversation;
};

/// Adds a message, reasoning, a call or its output.
void read_item(const Field& item, Transcript& transcript);

/// Says which response an item belongs to, and where.
inline std::string item_id(std::string_view prefix, std::string_view response_id, int index) {
  return formatted("{}{}_{}", prefix, response_id.substr(response_id.find('_')), index);
}

}  // namespace plancha::server
