#include "engine/stepper.h"

namespace plancha::test {

const Stepper::Call& Stepper::add(std::vector<engine::Job> jobs) {
  const Call& call = calls_.emplace_back(std::make_shared<engine::Request>(int(jobs.size())),
                                         std::vector<Generated>(jobs.size()));
  scheduler_.add(call.request, std::move(jobs));
  return call;
}

std::vector<engine::Job> Stepper::jobs(std::vector<Tokens> prompts, const GenerateOptions& options) const {
  const auto rules = std::make_shared<const engine::Rules>(engine::make_rules(options, {}, kVocabulary));
  std::vector<engine::Job> jobs;
  for (Tokens& prompt : prompts) {
    engine::Job& job = jobs.emplace_back(engine::Job{.tokens = std::move(prompt), .rules = rules});
    if (network_.encoder) job.source = std::exchange(job.tokens, {0});
    job.prompt_length = int(job.tokens.size());
    job.length_limit = rules->length_limit(job.prompt_length, context());
  }
  return jobs;
}

void Stepper::advance(int times) {
  for (; times > 0; --times) {
    scheduler_.advance();
    scheduler_.deliver();
    for (Call& call : calls_) {
      if (call.over()) continue;
      try {
        for (const engine::Event& event : call.request->take({}, false)) {
          call.replies[event.job].tokens.push_back(event.choice.chosen.token);
          call.replies[event.job].cached = event.cached_tokens;
          if (event.finish) ++call.finished;
        }
      } catch (const Error& error) {
        call.error = error.what();
      }
    }
  }
}

int64_t Stepper::finish(const Call& call) {
  const int64_t before = metrics_.steps;
  for (int64_t turns = 0; !call.over(); ++turns) {
    if (turns > 2 * (metrics_.steps - before) + 100) throw std::runtime_error("the scheduler has stalled");
    advance();
  }
  return metrics_.steps - before;
}

}  // namespace plancha::test
