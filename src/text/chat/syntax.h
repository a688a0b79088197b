#pragma once

#include "text/reply_layout.h"

// How each family of models marks its reasoning and its calls. The texts are patterns, as Exit describes
// them.
namespace plancha::text {

struct CallForm {
  enum Where {
    kMarked,   // anywhere
    kLoose,    // in free content, since nothing but the tool's name shows that it is a call
    kLeading,  // the same, but only before any other content
  };
  std::string call;
  Where where = kMarked;
  std::string next, close;  // where calls form a list: each further one, and its end
};

/// Where a reply is several messages, each of which starts by saying whom it is for.
struct Headers {
  std::string end, start;  // of a message; the prompt holds the first start
  std::string reasoning;
  std::vector<std::string> content;  // the first is the answer's
};

struct CallSyntax {
  /// What its templates need of a conversation.
  enum Need {
    kShortIds = 1,       // of nine characters
    kOneCallATurn = 2,   // each followed by its result
    kTextArguments = 4,  // not parsed
    kToolsInSystem = 8,  // as a field of that message
    kOnlyThinking = 16,  // before a call, and no content beside it
    kWholeTools = 32,    // with a description and parameters
  };
  std::string_view name;
  std::vector<std::string_view> signs;  // a template of the family holds them all
  std::vector<CallForm> forms;          // the first is the one that the model was taught
  Notation notation;
  Headers headers;
  unsigned needs = 0;
  CallForm written;  // for templates that do not write past calls themselves; has only $ and @
  std::vector<std::string_view> turn_ends;
};

struct ReasoningSyntax {
  std::string_view sign, open, close;
  std::vector<std::string_view> dropped;  // markers round the content
};

/// From a template's source. Null if it shows none.
const CallSyntax* find_call_syntax(std::string_view source);
const ReasoningSyntax* find_reasoning_syntax(std::string_view source);
/// What a model with no syntax of its own is asked to write.
const CallSyntax& hermes_syntax();

/// What a request wants of its reply.
struct Demands {
  std::vector<Tool> tools;  // that may be called
  bool forced = false;      // the reply is one call
  bool parallel = true;
  bool has_answer = false;  // its content has a grammar
  /// Where the prompt leaves off.
  enum Start { kAtStart, kInReasoning, kAfterReasoning, kInContent } start = kAtStart;
};

ReplyLayout lay_out_reply(const CallSyntax& calls, const ReasoningSyntax* reasoning, Demands demands);

}  // namespace plancha::text
