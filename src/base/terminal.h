#pragma once

#include <chrono>

// What a conversation needs of standard input, and a progress bar of standard error.
namespace plancha {

/// A pipe, a socket or a file; not a terminal, /dev/null or nothing.
bool input_is_redirected();
/// Whether reading would return at once, or does within this time.
bool input_arrives(std::chrono::milliseconds within);

/// 80 if it is not known.
int terminal_columns();
/// As Ctrl-Z does. Returns once the shell resumes the job.
void suspend_job();

}  // namespace plancha
