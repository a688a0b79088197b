#pragma once

#include "plancha/llm.h"
#include "server/body.h"

// What several APIs' requests have in common, in the engine's terms.
namespace plancha::server {

constexpr int kMaxChoices = 128, kMaxTopLogprobs = 20, kMaxStops = 64;
constexpr const char* kAnyObject = R"({"type": "object"})";

/// The table's options and the constraints. `own` lists the fields that the caller reads itself.
GenerateOptions read_options(const Field& fields, std::string_view own = "");
/// The same for an API that has one reply to a request.
GenerateOptions read_single_options(const Field& fields, std::string_view own = "");
/// From `logprobs` as a flag, and `top_logprobs`.
std::optional<int> read_logprobs(const Body& body);

/// Of an object such as OpenAI's `response_format`. Empty for plain text.
std::string response_schema(const Field& format);
/// `field` gave the schema, which may be empty.
void constrain(GenerateOptions& options, const Field& field, std::string schema);

/// Unless `thinking` says, the model thinks at any effort but "none".
std::string template_variables(const Body& body, const Field& effort, std::optional<bool> thinking = {});
/// Of messages in OpenAI's shape.
void check_length(const Field& messages, const LLM& llm);
/// Of a body in the shape of a chat completion's.
Conversation read_conversation(const Body& body, const LLM& llm);

}  // namespace plancha::server
