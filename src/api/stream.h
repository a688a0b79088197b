#pragma once

#include "api/loading.h"

namespace plancha {

class Stream::Source {
 public:
  virtual ~Source() = default;
  /// May be empty before the deadline too.
  virtual std::optional<Completion> next(engine::Clock::time_point deadline) = 0;
  virtual bool done() const = 0;
  /// Ends one completion, with no further piece.
  virtual void stop(int index) = 0;
  virtual void cancel() = 0;
};

/// A job for each prompt. `more_ends` are end tokens beside those that the options and the model's files
/// give. `defaults` stand in for its generation_config.json.
std::vector<engine::Job> generation_jobs(const LoadedModel& model, std::vector<Tokens> prompts,
                                         const GenerateOptions& options, const Tokens& more_ends = {},
                                         const Config* defaults = nullptr);

/// Those of generation_config.json, unless the options say how the reply ends.
std::vector<std::string> own_stop_strings(const LoadedModel& model, const GenerateOptions& options);

/// Pieces with tokens and no text. `constrain` makes a grammar's matcher for each completion.
std::unique_ptr<Stream::Source> generate_tokens(const std::shared_ptr<LoadedModel>& model,
                                                std::vector<engine::Job> prompts,
                                                const std::function<text::GrammarMatcher()>& constrain = {});

}  // namespace plancha
