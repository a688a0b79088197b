#pragma once

#include <CLI/CLI.hpp>

#include "options/table.h"

// Binds options to CLI11.
namespace plancha::cli {

CLI::Validator byte_size();

/// `take` gets each word as it was typed, where CLI11 would read "" or "{}" as no value.
CLI::Option* add_words(CLI::App& command, const std::string& name, const std::string& help,
                       std::function<void(std::string)> take);

/// The flag of a row, whose value must outlive the command.
CLI::Option* add_flag(CLI::App& command, const Option& option);

}  // namespace plancha::cli
