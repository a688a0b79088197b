#pragma once

#include "text/chat/jinja/value.h"
#include "text/chat/syntax.h"

// Tools, past calls and their results, as each template needs them. The messages have been normalised.
namespace plancha::text {

/// For a template with a syntax of its own. `writes_calls` is whether it shows a message's calls.
jinja::List fit_history(jinja::List messages, const jinja::List& tools, const CallSyntax& syntax,
                        bool writes_calls);

/// For a template with no tool syntax that we can read: the system message describes the tools, if any, and
/// earlier calls and results become text, all in Hermes' syntax.
jinja::List with_tools_as_text(const jinja::List& messages, const jinja::List& tools);

/// For a template with no system role: the first user's message starts with the system's text.
jinja::List without_system(jinja::List messages);

}  // namespace plancha::text
