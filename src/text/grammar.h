#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/reply_layout.h"
#include "text/tokenizer.h"

// Constrained decoding: which tokens keep a reply on its way to a text that a grammar accepts.
namespace plancha::text {

/// A vocabulary arranged for making masks. It takes some tens of milliseconds to build, so keep one
/// for each model, made on first use.
struct TokenIndex;
/// `logits` is the model's vocabulary size, and so the number of bits in a mask.
std::shared_ptr<const TokenIndex> index_tokens(const Tokenizer& tokenizer, int logits);

/// A compiled schema, which any number of matchers may share.
struct Grammar;
/// OpenAI's json_object mode is the schema {"type": "object"}. Throws kInvalidArgument for a schema that
/// is malformed, too large or satisfied by nothing, or that has a keyword which cannot be enforced.
std::shared_ptr<const Grammar> compile_schema(std::string_view schema);

/// Plain texts that match a regular expression from end to end.
std::shared_ptr<const Grammar> compile_regex(std::string_view pattern);
/// One of these texts.
std::shared_ptr<const Grammar> compile_choices(const std::vector<std::string>& texts);

/// A chat reply with its reasoning and calls. `answer` is the caller's grammar for its content, if it has
/// one. Null if nothing holds the reply. Throws, as compile_schema does, for a tool that is strict.
std::shared_ptr<const Grammar> compile_reply(const ReplyLayout& layout,
                                             std::shared_ptr<const Grammar> answer);

class Distinct;

/// One sequence's place in a grammar. A copy is cheap and goes its own way, so guessed tokens are tried on
/// one. Copies share their masks, and so belong to one thread at a time.
class GrammarMatcher {
 public:
  /// `end_tokens` are allowed exactly where the text may end.
  GrammarMatcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenIndex> index,
                 std::vector<int32_t> end_tokens);

  /// As Sampling::allowed, so empty if every token is. Valid until the next call on this or on a copy.
  /// Throws if the vocabulary cannot go on.
  const std::vector<uint32_t>& allowed();
  bool allows(int32_t token);
  /// Throws for a token that is not allowed.
  void accept(int32_t token);
  /// The text is whole and nothing can follow it, so generation may stop without an end token.
  bool finished() const;
  /// The next two tokens may be any, so the second can be sampled before the first is known.
  bool idle() const;

 private:
  class Machine;
  void start_afresh();
  const std::vector<uint32_t>& grammar_mask();

  std::shared_ptr<Machine> machine_;
  int32_t state_;
  std::shared_ptr<const Distinct> distinct_;  // within a set
  bool was_idle_ = false;                     // before the last token
};

}  // namespace plancha::text
