#include <ctime>

#include "base/error.h"
#include "base/os.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

namespace plancha::cli {
namespace {

std::string age_of(int64_t time) {
  constexpr std::pair<const char*, int64_t> kUnits[] = {
      {"year", 365 * 86400}, {"month", 30 * 86400}, {"day", 86400}, {"hour", 3600}, {"minute", 60}};
  for (const auto& [unit, seconds] : kUnits)
    if (const int64_t count = (std::time(nullptr) - time) / seconds; count > 0)
      return formatted("{} {}{} ago", count, unit, count == 1 ? "" : "s");
  return "just now";
}

void describe_removal(const Removal& removal) {
  constexpr size_t kShown = 20;
  note(formatted("this deletes {} from {}, in a cache that other programs share",
                 human_bytes(double(removal.bytes)), removal.folder));
  for (const std::string& file : std::span(removal.files).first(std::min(kShown, removal.files.size())))
    note(formatted("  {:.7}{}", file, file.substr(std::min(file.find('/'), file.size()))));
  if (removal.files.size() > kShown) note(formatted("  and {} more files", removal.files.size() - kShown));
}

void confirm_removal(const std::string& model, TextFile& answers) {
  std::fputs(formatted("Delete {}? [y/N] ", printable(model)).c_str(), stderr);
  const std::optional<std::string> line = answers.line();
  if (!is_terminal(stdin) || !line) std::fputs("\n", stderr);
  const std::string answer =
      lower_case(line.value_or("").substr(0, line.value_or("").find_last_not_of(" \n") + 1));
  if (answer != "y" && answer != "yes")
    fail(ErrorKind::kInvalidArgument, "{} is not deleted{}", model,
         line ? "" : ": --yes does so without asking");
}

}  // namespace

void run_list(const Arguments& arguments) {
  const std::vector<CachedModel> models = cached_models();
  if (arguments.json) {
    for (const CachedModel& model : models)
      write_result(json_line({{"name", model.name},
                              {"path", model.path},
                              {"bytes", model.bytes},
                              {"modified", model.modified},
                              {"model_type", model.info.model_type},
                              {"task", task_name(model.info.task)},
                              {"parameters", model.info.parameters}}));
    return;
  }
  if (models.empty()) return note("no model is cached yet: 'plancha pull MODEL' downloads one");
  size_t name_width = 4, type_width = 6;
  for (const CachedModel& model : models) {
    name_width = std::max(name_width, model.name.size());
    type_width = std::max(type_width, model.info.model_type.size());
  }
  const auto row = [&](std::string_view name, std::string_view size, std::string_view type,
                       std::string_view use, std::string_view age) {
    print_line("{:{}}  {:>9}  {:{}}  {:8}  {}", printable(name), name_width, size, type, type_width, use,
               age);
  };
  row("NAME", "SIZE", "FAMILY", "FOR", "DOWNLOADED");
  for (const CachedModel& model : models)
    row(model.name, human_bytes(double(model.bytes)), model.info.model_type, command_for(model.info),
        age_of(model.modified));
}

void run_rm(const Arguments& arguments) {
  for (const std::string& model : arguments.texts) remove_model(model, true);  // a slip deletes nothing
  TextFile answers("-");
  for (const std::string& model : arguments.texts) {
    describe_removal(remove_model(model, true));
    if (!arguments.yes) confirm_removal(model, answers);
    const Removal removal = remove_model(model);
    write_result(arguments.json
                     ? json_line({{"name", model},
                                  {"folder", removal.folder},
                                  {"files", removal.files},
                                  {"bytes", removal.bytes}})
                     : formatted("deleted {}, and freed {}\n", model, human_bytes(double(removal.bytes))));
  }
}

}  // namespace plancha::cli
