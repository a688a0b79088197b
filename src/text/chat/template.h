#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "plancha/chat.h"
#include "text/reply_layout.h"

namespace plancha::text {

/// A part of a message that is an image.
struct ImagePart {
  std::string place;               // such as messages[0].content[1]
  std::optional<std::string> url;  // with none, it is one of Conversation::images
  size_t given = 0;                // which one
  bool low_detail = false;
};

/// All that the engine needs to answer a conversation.
struct ChatPrompt {
  std::string text;  // to be tokenized without adding special tokens
  ReplyLayout layout;
  std::string_view reasoning_open;          // empty if no marker opens it
  std::vector<std::string_view> turn_ends;  // tokens that end the reply, beside the usual ones
  std::vector<ImagePart> images;            // in the order of the text
};

/// Keeps the special tokens in a message from being read as such.
using Quote = std::function<std::string(std::string_view)>;

struct PromptStyle {
  bool constrained = false;  // the caller has a grammar for the reply
  Quote quote;
  bool trust_system = false;      // system and developer messages are not quoted
  std::string_view image_marker;  // what the template writes for an image; empty if the model reads none
  std::string_view no_images;     // then, why not
};

/// A model's Jinja chat template. Cheap to copy, and safe from several threads.
class ChatTemplate {
 public:
  /// `sources` has "default", and may have "tool_use" for conversations with tools.
  /// `special_tokens` maps "bos_token" and the like to their text.
  ChatTemplate(const std::map<std::string, std::string>& sources,
               std::map<std::string, std::string> special_tokens);

  /// What transformers' apply_chat_template gives for the same messages, tools and variables.
  std::string render(const Conversation& conversation, bool add_generation_prompt) const;

  /// Checks a conversation, brings OpenAI's shapes to those that templates expect, and lays out the
  /// reply that its tools and tool_choice call for.
  ChatPrompt prepare(const Conversation& conversation, const PromptStyle& style = {}) const;

 private:
  struct Variant;
  const Variant& variant(bool has_tools) const;

  std::shared_ptr<const Variant> default_, tool_use_;
  std::map<std::string, std::string> special_tokens_;
};

}  // namespace plancha::text
