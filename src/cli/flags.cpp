#include "cli/flags.h"

#include <charconv>

#include "cli/input.h"
#include "options/fields.h"

namespace plancha::cli {
namespace {

template <class T>
concept Switch = std::same_as<T, bool> || std::same_as<T, std::optional<bool>>;
template <class T>
concept Text = std::same_as<T, std::string> || std::same_as<T, std::optional<std::string>>;
template <class T>
concept TextList =
    std::same_as<T, std::vector<std::string>> || std::same_as<T, std::optional<std::vector<std::string>>>;
template <class T>
concept Number = std::is_arithmetic_v<T> || std::is_arithmetic_v<std::remove_cvref_t<decltype(*T())>>;

void refuse_if(const std::string& complaint) {
  if (!complaint.empty()) throw CLI::ValidationError(complaint);
}

template <class T>
bool parse_number(std::string_view word, T& number) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc() && end == word.data() + word.size();
}

template <class T>
bool parse_number(std::string_view word, std::optional<T>& number) {
  return parse_number(word, number.emplace());
}

// JSON is given as its text, or as the name of its file.
std::string json_argument(const std::string& word) {
  const auto start = [](const std::string& text) { return text.find_first_not_of(" \t\r\n"); };
  refuse_if(start(word) == std::string::npos ? "is empty" : "");
  const std::string text = word[start(word)] == '{' ? word : read_text(word);
  refuse_if(start(text) == std::string::npos ? word + " is empty" : "");
  return text;
}

template <class T>
void set(const Option& option, T& value, const std::string& word) {
  if constexpr (Text<T>) {
    value = option.is(Option::kJson) ? json_argument(word) : word;
  } else if constexpr (std::same_as<T, std::vector<std::string>>) {
    value.push_back(word);
  } else if constexpr (TextList<T>) {
    (value ? *value : value.emplace()).push_back(word);
  } else if constexpr (Number<T>) {
    refuse_if(parse_number(word, value) ? "" : "cannot be '" + word + "'");
  } else {
    constexpr size_t kMaxDepth = 8;
    JsonText(word, option.flags(), kMaxDepth).root(option.flags()).read(option);
  }
  refuse_if(option.complaint());
}

}  // namespace

CLI::Validator byte_size() { return CLI::AsSizeValue(true).description("SIZE"); }

CLI::Option* add_words(CLI::App& command, const std::string& name, const std::string& help,
                       std::function<void(std::string)> take) {
  return command.add_option(name, CLI::callback_t(), help)->type_name("TEXT")->each(take);
}

CLI::Option* add_flag(CLI::App& command, const Option& option) {
  const std::string limits = option.limits();
  const std::string help = std::string(option.help) + (limits.empty() ? "" : " (" + limits + ")");
  return std::visit(
      [&]<class T>(T* value) {
        if constexpr (Switch<T>) {
          return command.add_flag_function(option.flags(), [=](int64_t count) { *value = count > 0; }, help);
        } else {
          CLI::Option* flag = add_words(command, option.flags(), help,
                                        [=](const std::string& word) { set(option, *value, word); });
          if (TextList<T>)
            return flag->take_all()->description(std::string(option.help) + "; may be repeated");
          if (option.is(Option::kBytes)) return flag->type_name("NUMBER")->transform(byte_size());
          return Text<T> ? flag : flag->type_name(Number<T> ? "NUMBER" : "JSON");
        }
      },
      option.value);
}

}  // namespace plancha::cli
