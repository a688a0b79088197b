#pragma once

#include "options/table.h"
#include "plancha/speech.h"

namespace plancha {

OptionTable table_of(TranscribeOptions& options);

}  // namespace plancha
