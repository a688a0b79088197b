#include "base/error.h"
#include "base/nearest.h"
#include "base/os.h"
#include "base/terminal.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/line_editor.h"
#include "cli/reply.h"

namespace plancha::cli {
namespace {

bool is_blank(std::string_view text) { return text.find_first_not_of(" \t\n") == text.npos; }

// A terminal quotes or escapes the name of a file that is dropped on it.
std::string typed_path(std::string typed) {
  typed.erase(typed.find_last_not_of(" \t") + 1);
  if (std::error_code absent; std::filesystem::exists(typed, absent)) return typed;
  if (typed.size() > 2 && typed.front() == typed.back() && (typed[0] == '\'' || typed[0] == '"'))
    return typed.substr(1, typed.size() - 2);
  for (size_t at = 0; (at = typed.find('\\', at)) != typed.npos; ++at) typed.erase(at, 1);
  return expand_path(typed).string();
}

struct UserMessage {
  std::string text;
  std::vector<Image> images;
};

std::vector<Image> images_of(const Arguments& arguments) {
  std::vector<Image> images;
  for (const std::string& path : arguments.images) images.push_back(image_argument(path));
  return images;
}

class Chat {
 public:
  explicit Chat(const Arguments& arguments)
      : arguments_(arguments),
        attached_(images_of(arguments)),
        llm_(arguments.model, arguments.load),
        system_(arguments.system) {
    note_device(llm_.model());
  }

  Stream start(const std::string& text) const {
    return llm_.stream(conversation({text, attached_}, 0), arguments_.generate);
  }

  void say(const std::string& text) { send({text, std::exchange(attached_, {})}); }

  // A slip of the hand must not end the conversation.
  void attach(const std::string& path) try {
    if (path.empty()) fail(ErrorKind::kInvalidArgument, "/image needs the name of a file");
    const Image image = image_argument(typed_path(path));
    llm_.encode(conversation({"", {image}}, exchanges_.size()));
    attached_.push_back(image);
    note("the image goes with your next message");
  } catch (const Error& error) {
    fail(ErrorKind::kInvalidArgument, "{}", error.what());
  }

  void clear(const std::string& /*nothing*/) {
    exchanges_.clear();
    attached_.clear();
    note("starting afresh");
  }

  void undo(const std::string& /*nothing*/) {
    take_last();
    note("the last exchange is forgotten");
  }

  void retry(const std::string& /*nothing*/) { send(take_last()); }

  void set_system(const std::string& text) {
    system_ = text;
    note(text.empty() ? "there is now no system message" : "the system message is set");
  }

  void help(const std::string& nothing);
  void leave(const std::string& /*nothing*/) { ended = true; }

  bool ended = false;

 private:
  struct Exchange {
    UserMessage message;
    std::string reply;
  };

  /// A message that is refused changes nothing.
  void send(const UserMessage& message) {
    const size_t first = first_that_fits(message);
    Stream stream = llm_.stream(conversation(message, first), arguments_.generate);
    if (first > 0)
      note(
          formatted("the context of {} tokens is full, so {} forgotten", llm_.model().info().context,
                    first == 1 ? "the oldest exchange is" : formatted("the oldest {} exchanges are", first)));
    exchanges_.erase(exchanges_.begin(), exchanges_.begin() + ptrdiff_t(first));
    exchanges_.push_back({message, print_reply(std::move(stream), arguments_.json).content});
  }

  Conversation conversation(const UserMessage& last, size_t first) const {
    Conversation result{.variables = arguments_.template_variables};
    Json messages = Json::array();
    const auto add = [&](const char* role, const Json& content) {
      messages.push_back({{"role", role}, {"content", content}});
    };
    const auto ask = [&](const UserMessage& message) {
      Json parts(message.images.size(), Json{{"type", "image"}});
      parts.push_back({{"type", "text"}, {"text", message.text}});
      add("user", parts);
      std::ranges::copy(message.images, std::back_inserter(result.images));
    };
    if (!system_.empty()) add("system", system_);
    for (const Exchange& exchange : std::span(exchanges_).subspan(first)) {
      ask(exchange.message);
      add("assistant", exchange.reply);
    }
    ask(last);
    result.messages = json_line(messages);
    return result;
  }

  // Forgetting makes the model read the rest again, so it frees half of the context at once. The latest
  // exchange stays if the reply has room.
  size_t first_that_fits(const UserMessage& message) const {
    constexpr int kUsualReply = 2048;
    const int context = llm_.model().info().context;
    const int limit =
        context - std::min(arguments_.generate.max_new_tokens.value_or(kUsualReply), context / 4);
    const auto tokens_from = [&](size_t first) -> int64_t {
      try {
        return std::ssize(llm_.encode(conversation(message, first)));
      } catch (const Error&) {  // too long to count, or else sending it will say what is wrong
        return context;
      }
    };
    size_t first = 0;
    while (first < exchanges_.size() &&
           tokens_from(first) > (first == 0 || first + 1 == exchanges_.size() ? limit : context / 2))
      ++first;
    return first;
  }

  UserMessage take_last() {
    if (exchanges_.empty()) fail(ErrorKind::kInvalidArgument, "nothing has been said yet");
    UserMessage message = std::move(exchanges_.back().message);
    exchanges_.pop_back();
    return message;
  }

  const Arguments& arguments_;
  std::vector<Image> attached_;  // for the next message
  LLM llm_;
  std::string system_;
  std::vector<Exchange> exchanges_;
};

struct ChatCommand {
  std::string_view name, argument;
  std::string_view help;  // empty for another name of the one above
  void (Chat::*run)(const std::string&);
};

constexpr ChatCommand kChatCommands[] = {
    {"/image", "FILE", "Add an image to your next message", &Chat::attach},
    {"/clear", "", "Start afresh", &Chat::clear},
    {"/retry", "", "Ask for the last reply again", &Chat::retry},
    {"/undo", "", "Forget the last message and its reply", &Chat::undo},
    {"/system", "TEXT", "Set the system message, or with no text remove it", &Chat::set_system},
    {"/help", "", "Show this", &Chat::help},
    {"/?", "", "", &Chat::help},
    {"/exit", "", "Leave, as Ctrl-D does", &Chat::leave},
    {"/quit", "", "", &Chat::leave},
    {"/bye", "", "", &Chat::leave},
};

void Chat::help(const std::string& /*nothing*/) {
  std::string text;
  const auto add = [&](std::string_view what, std::string_view does) {
    text += formatted("  {:14}{}\n", what, does);
  };
  for (const ChatCommand& command : kChatCommands)
    if (!command.help.empty()) add(formatted("{} {}", command.name, command.argument), command.help);
  add("//TEXT", "Send a message that starts with a slash");
  add("Alt-Enter", "Start a new line, as \\ before Enter does. A paste is one message");
  add("Ctrl-C", "Stop a reply, or drop what you have typed");
  std::fputs(text.c_str(), stderr);
}

std::vector<std::string> chat_command_names() {
  std::vector<std::string> names;
  for (const ChatCommand& command : kChatCommands) names.emplace_back(command.name);
  return names;
}

// A path such as /etc/hosts is no command, nor is an unknown word in a pipe.
void take_turn(Chat& chat, const std::string& turn, bool typed) {
  const std::string word = turn.substr(0, turn.find_first_of(" \t\n"));
  const std::string rest = turn.substr(std::min(turn.find_first_not_of(" \t\n", word.size()), turn.size()));
  if (const auto* command = std::ranges::find(kChatCommands, word, &ChatCommand::name);
      command != std::end(kChatCommands)) {
    if (command->argument.empty() && !rest.empty())
      fail(ErrorKind::kInvalidArgument, "{0} takes no text; /{0} sends it to the model", word);
    return (chat.*command->run)(rest);
  }
  const auto is_word_from = [&](size_t start) {
    return word.size() > start &&
           lower_case(word).find_first_not_of("abcdefghijklmnopqrstuvwxyz?", start) == word.npos;
  };
  if (typed && word.starts_with('/') && is_word_from(1))
    fail(ErrorKind::kInvalidArgument, "there is no command {}: try {}", word,
         nearest(word, chat_command_names()).value_or("/help"));
  if (!is_blank(turn)) chat.say(word.starts_with("//") && is_word_from(2) ? turn.substr(1) : turn);
}

void converse(Chat& chat) {
  const bool typed = is_terminal(stdin);
  if (typed) note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves");
  std::optional<LineEditor> editor;
  if (typed && is_terminal(stderr)) editor.emplace(chat_command_names());
  TextFile lines("-");
  for (std::optional<std::string> turn; !chat.ended && (turn = editor ? editor->read() : lines.line());) {
    if (turn->ends_with('\n')) turn->pop_back();
    try {
      take_turn(chat, *turn, typed);
    } catch (const Error& error) {
      if (!typed || error.kind() != ErrorKind::kInvalidArgument) throw;
      note(error.what());
    }
  }
}

// What is piped in goes before the prompt, which usually asks about it.
std::string whole_message(const std::string& argument) {
  std::string prompt = text_argument(argument);
  if (argument == "-" || !input_is_redirected()) return prompt;
  if (!input_arrives(std::chrono::seconds(3)))
    note("waiting for standard input to end; add </dev/null if it has nothing for the model");
  const std::string piped = read_text("-");
  return is_blank(piped) ? prompt : piped.substr(0, piped.find_last_not_of('\n') + 1) + "\n\n" + prompt;
}

}  // namespace

void run_chat(const Arguments& arguments) {
  if (arguments.text) {
    const std::string message = whole_message(*arguments.text);
    const Chat chat(arguments);
    return print_only_reply(chat.start(message), arguments.json);
  }
  Chat chat(arguments);
  converse(chat);
}

}  // namespace plancha::cli
