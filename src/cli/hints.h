#pragma once

#include <CLI/CLI.hpp>
#include <span>

#include "plancha/error.h"

// Help with a command line that is wrong or unfinished.
namespace plancha::cli {

/// For an unknown command or option, an error that names the nearest. Empty if all are known.
std::string explain_unknown(CLI::App& app, std::span<char*> words);

/// The command that takes a model which `used` has refused for its kind. Empty if that was not the cause.
std::string_view better_command(std::string_view used, const std::string& model, const Error& refusal);

/// The hidden command that the shells' scripts call.
constexpr std::string_view kCompleteCommand = "__complete";
/// What the last of the words may become, a line each. With none, the shell offers files.
std::string completions(CLI::App& app, std::span<char*> words);
/// Of "bash", "zsh" or "fish".
std::string_view completion_script(std::string_view shell);

}  // namespace plancha::cli
