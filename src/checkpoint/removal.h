#pragma once

#include "plancha/files.h"

namespace plancha {

/// See remove_model.
Removal remove_from_cache(const std::string& model, bool dry_run);

}  // namespace plancha
