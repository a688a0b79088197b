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

/// Pieces with tokens and no text. `constrain` makes a grammar's matcher for each completion.
std::unique_ptr<Stream::Source> generate_tokens(const std::shared_ptr<LoadedModel>& model,
                                                std::vector<engine::Job> prompts,
                                                const std::function<text::GrammarMatcher()>& constrain = {});

}  // namespace plancha
