#include <editline/readline.h>

#include <clocale>

#include "base/error.h"
#include "base/os.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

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

// Prints a reply as it comes, until its end or Ctrl-C, and then its speed.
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
      std::fputs(piece->reasoning.c_str(), stderr);
      if (!piece->content.empty() && reply.content.empty() && !reply.reasoning.empty())
        std::fputs("\n\n", stderr);
      write_result(piece->content);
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

// The user's next line, with editing and history on a terminal. Empty at the end of the input.
std::optional<std::string> next_turn(TextFile& piped) {
  if (!is_terminal(stdin)) {
    std::optional<std::string> line = piped.line();
    if (line && line->ends_with('\n')) line->pop_back();
    return line;
  }
  const std::unique_ptr<char, void (*)(void*)> line(readline("> "), std::free);
  if (line && *line) add_history(line.get());
  return line ? std::optional<std::string>(line.get()) : std::nullopt;
}

class Chat {
 public:
  explicit Chat(const Arguments& arguments) : arguments_(arguments), llm_(arguments.model, arguments.load) {
    note_device(llm_.model());
    clear();
  }

  void clear() {
    messages_ = Json::array();
    if (!arguments_.system.empty()) messages_.push_back(message("system", arguments_.system));
  }

  Stream ask(const std::string& text) const {
    Json messages = messages_;
    messages.push_back(message("user", text));
    return llm_.stream(
        Conversation{.messages = json_line(messages), .variables = arguments_.template_variables},
        arguments_.generate);
  }

  void converse(const std::string& text) {
    const Completion reply = print_reply(ask(text), arguments_.json);
    messages_.push_back(message("user", text));
    messages_.push_back(message("assistant", reply.content));
  }

 private:
  static Json message(const char* role, const std::string& content) {
    return {{"role", role}, {"content", content}};
  }

  const Arguments& arguments_;
  LLM llm_;
  Json messages_;
};

}  // namespace

void run_generate(const Arguments& arguments) {
  const std::array prompts = {text_argument(*arguments.text)};
  const LLM llm(arguments.model, arguments.load);
  note_device(llm.model());
  print_only_reply(llm.stream(prompts, arguments.generate), arguments.json);
}

void run_chat(const Arguments& arguments) {
  if (arguments.text) {
    const std::string prompt = text_argument(*arguments.text);
    const Chat chat(arguments);
    return print_only_reply(chat.ask(prompt), arguments.json);
  }
  Chat chat(arguments);
  std::setlocale(LC_CTYPE, "C.UTF-8");  // or libedit drops what is not ASCII
  rl_outstream = stderr;
  if (is_terminal(stdin)) note("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves");
  TextFile piped("-");
  for (std::optional<std::string> turn; (turn = next_turn(piped)) && turn != "/exit";) {
    try {
      if (turn == "/clear") {
        chat.clear();
      } else if (turn->find_first_not_of(" \t") != std::string::npos) {
        chat.converse(*turn);
      }
    } catch (const Error& error) {
      if (!is_terminal(stdin) || error.kind() != ErrorKind::kInvalidArgument) throw;
      note(error.what());
    }
  }
}

}  // namespace plancha::cli
