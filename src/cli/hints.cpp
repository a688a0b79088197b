#include "cli/hints.h"

#include "api/loading.h"
#include "base/nearest.h"
#include "base/strings.h"
#include "checkpoint/cache.h"
#include "cli/commands.h"
#include "options/table.h"

namespace plancha::cli {
namespace {

using Words = std::vector<std::string>;

// What other programs call our commands and options.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"run", "chat"},
    {"ls", "list"},
    {"models", "list"},
    {"remove", "rm"},
    {"delete", "rm"},
    {"download", "pull"},
    {"show", "inspect"},
    {"info", "inspect"},
    {"convert", "export"},
    {"quantize", "export"},
    {"embedding", "embed"},
    {"benchmark", "bench"},
    {"complete", "generate"},
    {"help", "--help"},
    {"version", "--version"},
    {"--max-tokens", "--max-new-tokens"},
    {"--n-predict", "--max-new-tokens"},
    {"--ctx-size", "--context"},
    {"--max-model-len", "--context"},
    {"--repeat-penalty", "--repetition-penalty"},
    {"--system-prompt", "--system"},
    {"--served-model-name", "--name"},
    {"--force", "--yes"}};

CLI::App* find_command(CLI::App& app, std::string_view name) {
  for (CLI::App* command : app.get_subcommands({}))
    if (command->get_name() == name) return command;
  return nullptr;
}

// Its commands and its long options.
Words words_of(CLI::App& app) {
  Words words;
  for (const CLI::App* command : app.get_subcommands({})) words.push_back(command->get_name());
  for (const CLI::Option* option : app.get_options())
    for (const std::string& name : option->get_lnames()) words.push_back("--" + name);
  return words;
}

std::optional<std::string> meant_word(CLI::App& app, std::string_view word) {
  const Words known = words_of(app);
  for (const auto& [other, ours] : kOtherNames)
    if (word == other && std::ranges::contains(known, ours)) return std::string(ours);
  return nearest(word, known);
}

// A name is put on the command line as it stands, so one that a shell would read otherwise is left out.
Words cached_names() {
  Words names;
  for (const CacheEntry& entry : cache_entries())
    if (lower_case(entry.name).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-/:@") ==
        std::string::npos)
      names.push_back(entry.name);
  return names;
}

Words values_of(std::string_view flag) {
  if (flag == "--draft" || flag == "--reference") return cached_names();
  if (flag == "--device") return {"auto", "cpu", "vulkan", "cuda"};
  LoadOptions options;
  for (const Option& option : table_of(options))
    if (option.flags() == flag) return {option.choices.begin(), option.choices.end()};
  return {};
}

Words candidates(CLI::App& app, std::span<char*> before, std::string_view last) {
  if (before.empty()) return words_of(app);
  CLI::App* command = find_command(app, before[0]);
  if (!command) return {};
  int positionals = 0;
  for (size_t i = 1; i < before.size(); ++i) {
    const CLI::Option* option = before[i][0] == '-' ? command->get_option_no_throw(before[i]) : nullptr;
    if (before[i][0] != '-') ++positionals;
    if (option && option->get_expected_min() > 0 && ++i == before.size()) return values_of(before.back());
  }
  if (last.starts_with('-')) return words_of(*command);
  if (command->get_option_no_throw("SHELL")) return {"bash", "zsh", "fish"};
  const CLI::Option* model = command->get_option_no_throw("MODEL");
  return model && positionals < model->get_items_expected_max() ? cached_names() : Words();
}

}  // namespace

std::string explain_unknown(CLI::App& app, std::span<char*> words) {
  if (words.empty()) return "";
  const std::string first = words[0];
  CLI::App* command = find_command(app, first);
  if (!command) {
    const std::string meant =
        meant_word(app, first).value_or(first.find_first_of("/.") != first.npos ? "chat " + first : "--help");
    return formatted("there is no command '{}': try 'plancha {}'", first, meant);
  }
  for (const std::string_view word : words.subspan(1)) {
    if (word == "--") break;
    const std::string flag(word.substr(0, word.find('=')));
    if (!flag.starts_with("--") || command->get_option_no_throw(flag)) continue;
    return formatted("{} has no option {}: try {}", first, flag,
                     meant_word(*command, flag).value_or("--help"));
  }
  return "";
}

std::string_view better_command(std::string_view used, const std::string& model, const Error& refusal) {
  const bool generates = used == "chat" || used == "generate";
  const ErrorKind kind = refusal.kind();
  if (!generates && used != "classify" && used != "rerank" && used != "transcribe") return "";
  if (kind != ErrorKind::kUnsupported && kind != ErrorKind::kBadFile) return "";
  try {
    const std::string_view suited = command_for(describe_model(model, {.local_files_only = true}));
    if (!generates || (suited != "chat" && suited != "generate")) return suited == used ? "" : suited;
    return std::string_view(refusal.what()).contains("no chat template") ? "generate" : "";
  } catch (const Error&) {
    return "";
  }
}

std::string completions(CLI::App& app, std::span<char*> words) {
  std::string lines;
  if (words.empty()) return lines;
  for (const std::string& word : candidates(app, words.first(words.size() - 1), words.back()))
    if (word.starts_with(words.back())) lines += word + "\n";
  return lines;
}

std::string_view completion_script(std::string_view shell) {
  // bash would cut a word at its colon, so the line is split here, and only the part after that is replaced.
  if (shell == "bash")
    return R"sh(_plancha() {
  local line=${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  [[ $line == *' ' ]] && words+=('')
  mapfile -t COMPREPLY < <("$1" __complete "${words[@]:1}" 2>/dev/null)
  COMPREPLY=("${COMPREPLY[@]#"${words[-1]%"$2"}"}")
}
complete -o default -F _plancha plancha
)sh";
  if (shell == "zsh")
    return R"sh(_plancha() {
  local found=(${(f)"$($words[1] __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  compadd -a found || _files
}
compdef _plancha plancha
)sh";
  return R"sh(complete -c plancha -a '(plancha __complete (commandline -opc)[2..] (commandline -ct) 2>/dev/null)'
)sh";
}

}  // namespace plancha::cli
