#pragma once

#include "text/chat/jinja/value.h"
#include "text/chat/template.h"

namespace plancha::text {

struct MessageStyle {
  bool knows_developer = false;  // if not, that role becomes "system"
  Quote quote;
  bool trust_system = false;  // system and developer messages are not quoted
};

/// What transformers does to messages before any template: it drops keys that are null, and gives reasoning
/// the names that templates look for.
jinja::Value tidy_messages(const jinja::Value& messages);

/// OpenAI's messages as templates expect them: content is a string, and a call's arguments are an object.
/// Images leave their marks in that string; see image_parts.h.
jinja::List normalise_messages(const jinja::Value& messages, const MessageStyle& style,
                               std::vector<ImagePart>& images);

/// Quotes each string in a JSON value.
jinja::Value quote_strings(const jinja::Value& value, const Quote& quote);

}  // namespace plancha::text
