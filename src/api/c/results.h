#pragma once

#include "api/c/boundary.h"
#include "plancha/encoders.h"
#include "plancha/files.h"
#include "plancha/speech.h"

// The C++ API's structs as the C API's results.
namespace plancha::c {

plancha_result describe_options();
plancha_result to_result(const std::vector<DeviceInfo>& devices);
plancha_result to_result(const std::vector<CachedModel>& models);
plancha_result to_result(const Removal& removal);
plancha_result to_result(const ModelInfo& info, const std::optional<Metrics>& metrics = {},
                         const std::optional<SentenceSettings>& sentence = {});
plancha_result to_result(std::vector<Completion> completions);
plancha_result to_result(std::vector<Forward> forwards);
plancha_result to_result(Generated generated);
plancha_result to_result(const std::vector<Transcript>& transcripts);
plancha_result to_result(Matrix matrix);
plancha_result to_result(Encoded encoded);
plancha_result to_result(const Tagged& tagged);

}  // namespace plancha::c
