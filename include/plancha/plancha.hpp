#pragma once

// The whole C++ API. plancha.h is the C one.
#include "plancha/diagnose.h"
#include "plancha/encoders.h"
#include "plancha/error.h"
#include "plancha/files.h"
#include "plancha/kernel.h"
#include "plancha/llm.h"
#include "plancha/measure.h"
#include "plancha/speech.h"
