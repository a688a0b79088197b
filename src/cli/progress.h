#pragma once

#include "plancha/types.h"

namespace plancha::cli {

/// Draws a bar with the time left on a terminal, and elsewhere prints a line every ten seconds. Throws once
/// interrupted.
void show_progress(const Progress& progress);
/// The same for the bytes of a file, with its size and the rate.
void show_transfer(const Progress& progress);
void clear_progress();

}  // namespace plancha::cli
