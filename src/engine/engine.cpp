#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"

namespace plancha::engine {
namespace {

using namespace std::chrono_literals;

constexpr auto kTick = 100ms, kRetry = 5000ms;
constexpr auto kGpuSpin = 500us;

template <class Ready>
void spin(Clock::duration time, Ready ready) {
  for (const auto end = Clock::now() + time; !ready() && Clock::now() < end;) std::this_thread::yield();
}

}  // namespace

Ticket::~Ticket() {
  if (request_ && !request_->finished()) cancel();
}

std::vector<Event> Ticket::take(Clock::time_point deadline) const {
  engine_->check_process();
  return request_->take(deadline, false);
}

std::vector<Event> Ticket::collect(const std::function<void()>& tick) const {
  engine_->check_process();
  spin(engine_->spin_, [&] { return request_->finished(); });
  std::vector<Event> events;
  while ((events = request_->take(Clock::now() + kTick, true)).empty()) tick();
  return events;
}

std::vector<Event> Ticket::wait(const std::function<void()>& tick) const {
  std::vector<Event> events = collect(tick);
  std::vector<Event> by_job(events.size());
  for (Event& event : events) by_job[event.job] = std::move(event);
  return by_job;
}

void Ticket::stop(int job) const {
  request_->stop(job);
  engine_->has_stopped_jobs_ = true;
}

void Ticket::cancel() const {
  if (engine_->forked()) return;  // the request's lock may be held by a thread that is not there
  request_->cancel();
  engine_->has_stopped_jobs_ = true;
}

Engine::Engine(models::Network network, std::optional<models::Network> draft, std::unique_ptr<Device> device,
               EngineOptions options)
    : network_(std::move(network)),
      draft_(std::move(draft)),
      options_(std::move(options)),
      process_(process_id()),
      device_(std::move(device)) {
  load();
  context_ = scheduler_->context();
  if (device_->description().kind < DeviceKind::kSoftwareGpu) spin_ = kGpuSpin;
  metrics_ = counts_;
  thread_ = std::thread([this] { run(); });
}

Engine::~Engine() {
  if (forked()) {
    thread_.detach();
    std::ignore = mail_.release();
    std::ignore = scheduler_.release();
    std::ignore = device_.release();
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    inbox_.closed = true;
    has_mail_ = true;
  }
  mail_->notify_one();
  thread_.join();
}

bool Engine::forked() const { return process_id() != process_; }

void Engine::check_process() const {
  if (forked())
    fail(ErrorKind::kUnsupported,
         "this model was loaded before the process forked: load it again in the child");
}

void Engine::check_caller() const {
  check_process();
  if (std::this_thread::get_id() == thread_.get_id())
    fail(ErrorKind::kInvalidArgument, "a kernel cannot call the model that runs it");
}

void Engine::check_queue() const {
  if (options_.max_queue == 0) return;
  check_process();
  const std::lock_guard lock(mutex_);
  if (const int64_t calls = calls_ + inbox_.calls;
      calls - options_.scheduler.max_sequences >= options_.max_queue)
    fail(ErrorKind::kBusy, "the queue is full: {} requests are running or waiting", calls);
}

Ticket Engine::submit(std::vector<Job> jobs, const Ticket* earlier) {
  check_caller();
  auto request = std::make_shared<Request>(int(jobs.size()),
                                           earlier != nullptr ? earlier->request_->call() : next_serial());
  {
    const std::lock_guard lock(mutex_);
    inbox_.jobs += std::ssize(jobs);
    if (earlier == nullptr) ++inbox_.calls;
    inbox_.requests.emplace_back(request, std::move(jobs));
    has_mail_ = true;
  }
  mail_->notify_one();
  return {*this, std::move(request)};
}

void Engine::call(std::function<void(Device&, Scheduler&)> task) {
  check_caller();
  std::future<void> result;
  {
    const std::lock_guard lock(mutex_);
    result = inbox_.tasks
                 .emplace_back([&] {
                   if (!scheduler_) throw Error(ErrorKind::kDevice, counts_.failure);
                   task(*device_, *scheduler_);
                 })
                 .get_future();
    has_mail_ = true;
  }
  mail_->notify_one();
  result.get();
}

Metrics Engine::metrics() const {
  check_process();
  const std::lock_guard lock(mutex_);
  Metrics now = metrics_;
  now.waiting += inbox_.jobs;
  return now;
}

void Engine::load() {
  std::unique_ptr<Scheduler> draft;
  if (draft_) draft = std::make_unique<Scheduler>(*draft_, *device_, options_.scheduler, draft_counts_);
  scheduler_ = std::make_unique<Scheduler>(network_, *device_, options_.scheduler, counts_, std::move(draft));
}

void Engine::run() {
  while (wait_for_work()) {
    try {
      work();
    } catch (const std::exception& error) {
      recover(error);
    }
  }
}

bool Engine::wait_for_work() {
  const bool busy = scheduler_ && scheduler_->busy();
  if (busy && !has_mail_) return true;
  if (!busy) spin(spin_, [&] { return has_mail_.load(); });
  std::unique_lock lock(mutex_);
  const auto has_work = [&] { return busy || has_mail_ || !inbox_.tasks.empty(); };
  if (next_attempt_) {
    mail_->wait_until(lock, *next_attempt_, has_work);
  } else {
    mail_->wait(lock, has_work);
  }
  return !inbox_.closed;
}

void Engine::work() {
  decltype(Inbox::requests) requests;
  std::deque<std::packaged_task<void()>> tasks;
  const bool idle = !scheduler_ || !scheduler_->busy();
  if (has_mail_ || idle) {
    const std::lock_guard lock(mutex_);
    has_mail_ = inbox_.closed;
    requests.swap(inbox_.requests);
    metrics_.waiting += std::exchange(inbox_.jobs, 0);
    calls_ += std::exchange(inbox_.calls, 0);
    if (idle && requests.empty()) tasks.swap(inbox_.tasks);
  }
  for (auto& task : tasks) task();
  if (!requests.empty()) std::erase_if(accepted_, [](const auto& request) { return request.expired(); });
  for (const auto& entry : requests) accepted_.push_back(entry.first);

  if (!scheduler_) {
    device_ = options_.reopen_device(network_.program);
    load();
    log_info("the model is loaded again");
    next_attempt_.reset();
    counts_.healthy = true;
    counts_.failure.clear();
    ++counts_.reloads;
  }
  for (auto& [request, jobs] : requests) scheduler_->add(request, std::move(jobs));
  if (has_stopped_jobs_.exchange(false)) scheduler_->notice_stops();
  scheduler_->advance();
  // First, so that a caller who has seen a job end sees its pages back too.
  publish_metrics(scheduler_->calls());
  scheduler_->deliver();
}

// Nothing is known of a device after a step has thrown, so everything on it is given up.
void Engine::recover(const std::exception& error) {
  const Error cause = error_of(error);
  log_debug("the engine failed: {}", cause.what());
  next_attempt_ = Clock::now() + (counts_.healthy ? 0ms : kRetry);
  counts_.healthy = false;
  counts_.failure = cause.what();
  counts_.running = counts_.waiting = counts_.pages_in_use = counts_.pages_cached = counts_.pages_allocated =
      0;
  publish_metrics(0);
  for (const auto& accepted : std::exchange(accepted_, {}))
    if (const auto request = accepted.lock()) request->fail(cause);
  scheduler_.reset();
  device_.reset();
}

void Engine::publish_metrics(int calls) {
  const std::lock_guard lock(mutex_);
  metrics_ = counts_;
  calls_ = calls;
}

}  // namespace plancha::engine
