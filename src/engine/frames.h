#pragma once

#include "engine/step.h"

// A window of sound as an encoder's source. In a job, tokens only hold its rows' places.
namespace plancha::engine {

/// A job for a window's features, a row a frame, which it checks. Its copies share the encoded window, and no
/// other job does.
Job hearing_job(const models::Hearing& hearing, Matrix frames);

/// Gives an encoder's step the input that models::Hearing describes.
void lay_out_frames(Batch& batch, const Step& step, const models::Hearing& hearing);

}  // namespace plancha::engine
