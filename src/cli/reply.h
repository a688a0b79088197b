#pragma once

#include "plancha/generation.h"

namespace plancha::cli {

/// Prints a reply as it comes, until its end or Ctrl-C, and then its speed.
Completion print_reply(Stream stream, bool json);
/// The same, but Ctrl-C ends the command.
void print_only_reply(Stream stream, bool json);

}  // namespace plancha::cli
