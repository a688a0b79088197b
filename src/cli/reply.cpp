#include "cli/reply.h"

#include "base/error.h"
#include "base/os.h"
#include "cli/console.h"

namespace plancha::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

Json to_json(const Completion& reply) {
  Json result = {
      {"text", reply.content},
      {"token_ids", reply.tokens},
      {"finish_reason", reply.finish_reason ? finish_reason_name(*reply.finish_reason) : "cancelled"},
      {"prompt_tokens", reply.prompt_tokens},
      {"cached_tokens", reply.cached_tokens}};
  if (!reply.reasoning.empty()) result["reasoning"] = reply.reasoning;
  for (const TokenScores& scores : reply.logprobs)
    result["logprobs"].push_back(scores.chosen.log_probability);
  return result;
}

// A model's text, which may come from a stranger's document, must not steer the terminal.
std::string shown_on(std::FILE* stream, std::string text) {
  if (is_terminal(stream))
    std::erase_if(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; });
  return text;
}

}  // namespace

Completion print_reply(Stream stream, bool json) {
  const InterruptScope interrupts;
  const Clock::time_point start = Clock::now();
  Clock::time_point first_token = start;
  size_t first_tokens = 0;
  Completion reply;
  while (!stream.done() && !InterruptScope::interrupted()) {
    const std::optional<Completion> piece = stream.next(std::chrono::milliseconds(100));
    if (!piece) continue;
    if (reply.tokens.empty()) first_token = Clock::now(), first_tokens = piece->tokens.size();
    if (!json) {
      std::fputs(shown_on(stderr, piece->reasoning).c_str(), stderr);
      if (!piece->content.empty() && reply.content.empty() && !reply.reasoning.empty())
        std::fputs("\n\n", stderr);
      write_result(shown_on(stdout, piece->content));
    }
    reply.append(*piece);
  }
  const double decoding = seconds_between(first_token, Clock::now());
  write_result(json ? json_line(to_json(reply)) : "\n");

  std::string speed =
      formatted("{} prompt tokens in {:.2f} s, {} new", reply.prompt_tokens - reply.cached_tokens,
                seconds_between(start, first_token), reply.tokens.size());
  if (reply.tokens.size() > first_tokens)
    speed += formatted(" at {:.1f} tokens/s", double(reply.tokens.size() - first_tokens) / decoding);
  if (reply.finish_reason == FinishReason::kLength) speed += "; stopped at the length limit";
  if (reply.finish_reason) note(speed);
  return reply;
}

void print_only_reply(Stream stream, bool json) {
  if (!print_reply(std::move(stream), json).finish_reason) fail(ErrorKind::kCancelled, "interrupted");
}

}  // namespace plancha::cli
