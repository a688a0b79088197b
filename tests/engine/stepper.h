#pragma once

#include "engine/fixtures.h"

namespace plancha::test {

/// A scheduler that the test itself steps, so that what happens in which step does not depend on timing.
class Stepper {
 public:
  /// What has come of one request.
  struct Call {
    std::shared_ptr<engine::Request> request;
    std::vector<Generated> replies;
    size_t finished = 0;
    std::string error;

    bool over() const { return finished == replies.size() || !error.empty(); }
  };

  Stepper(models::Network network, std::unique_ptr<Device> device,
          const engine::SchedulerOptions& options = {Precision::kFloat32},
          std::optional<models::Network> draft = {})
      : network_(std::move(network)),
        draft_(std::move(draft)),
        device_(std::move(device)),
        scheduler_(network_, *device_, options, metrics_,
                   draft_ ? std::make_unique<engine::Scheduler>(*draft_, *device_, options, draft_metrics_)
                          : nullptr) {}

  const Call& add(std::vector<engine::Job> jobs);
  const Call& add(std::vector<Tokens> prompts, const GenerateOptions& options) {
    return add(jobs(std::move(prompts), options));
  }
  std::vector<engine::Job> jobs(std::vector<Tokens> prompts, const GenerateOptions& options) const;
  void advance(int times = 1);
  /// Returns how many steps were queued until the call was over.
  int64_t finish(const Call& call);

  const Metrics& metrics() const { return metrics_; }
  int context() const { return scheduler_.context(); }

 private:
  models::Network network_;
  std::optional<models::Network> draft_;
  std::unique_ptr<Device> device_;
  Metrics metrics_, draft_metrics_;
  engine::Scheduler scheduler_;
  std::deque<Call> calls_;
};

}  // namespace plancha::test
