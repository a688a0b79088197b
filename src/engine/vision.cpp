#include "engine/vision.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <set>

#include "backends/devices.h"
#include "base/log.h"
#include "engine/request.h"

namespace plancha::engine {
namespace {

constexpr size_t kMostImageKeys = 1 << 16, kMostKeptImages = 1024;
constexpr int64_t kMostKeptBytes = 256 << 20;
constexpr int64_t kTowerWorkspaceBytes = 256 << 20;
// Multiplications in a step that others wait for: a few tenths of a second.
constexpr int64_t kHostTowerStep = int64_t(1) << 35, kIntegratedTowerStep = int64_t(1) << 39,
                  kDiscreteTowerStep = int64_t(1) << 44;

int64_t pixel_bytes(const media::PreparedImage& image) {
  int64_t bytes = 0;
  for (const media::Pixels& view : image.views) bytes += 3 * view.area();
  return bytes;
}

}  // namespace

// An image whose number is forgotten gets a new one, and is read again.
int32_t Vision::key(const media::Digest& digest) {
  if (const auto found = keys_.find(digest); found != keys_.end()) return found->second;
  if (keys_.size() == kMostImageKeys) keys_.clear();
  return keys_[digest] =
             kFirstKey + int32_t(keys_given_++ % (std::numeric_limits<int32_t>::max() - kFirstKey));
}

std::shared_ptr<const Encoding> Vision::encoding(const std::shared_ptr<const media::PreparedImage>& image) {
  const auto is_it = [&](const auto& it) { return it && it->digest == image->digest; };
  if (const auto found = std::ranges::find_if(kept_, is_it); found != kept_.end()) {
    kept_.splice(kept_.begin(), kept_, found);
    return kept_.front();
  }
  for (const Work& work : queue_)
    if (auto queued = work.encoding.lock(); is_it(queued)) return queued;
  auto encoding = std::make_shared<Encoding>(image->digest);
  queue_.push_back({encoding, image});
  return encoding;
}

void Vision::advance(bool shared) {
  queue_.remove_if([](const Work& work) { return work.encoding.expired(); });
  if (queue_.empty()) return;
  // By turns the oldest, so that none starves, and the smallest, so that none waits long behind a large one.
  oldest_first_ = !oldest_first_;
  const auto work = oldest_first_ ? queue_.begin() : std::ranges::min_element(queue_, {}, [](const Work& it) {
    return pixel_bytes(*it.image);
  });
  const std::shared_ptr<Encoding> encoding = work->encoding.lock();
  try {
    run(*work, shared);
    if (!work->pass->done()) return;
    encoding->results = work->pass->take_results();
    encoding->cells = work->pass->cells();
    ++metrics_.encoded_images;
    keep(encoding);
  } catch (const std::exception& exception) {
    const Error error = error_of(exception);
    if (error.kind() == ErrorKind::kDevice) throw;
    if (error.kind() == ErrorKind::kOutOfMemory && work->pass && !std::exchange(work->is_cramped, true))
      return work->pass.reset();
    encoding->error = error;
  }
  queue_.erase(work);
}

void Vision::run(Work& work, bool shared) {
  if (!runner_) load();
  const Clock::time_point start = Clock::now();
  if (!work.pass) {
    work.pass.emplace(tower_, *work.image, budget(work, shared));
    give_pages(work);
  }
  work.pass->step(*runner_, work.pages);
  metrics_.tower_microseconds += (Clock::now() - start) / std::chrono::microseconds(1);
}

// The cache never shrinks, so by now it may have taken the device's memory.
void Vision::load() {
  int64_t bytes = kTowerWorkspaceBytes;
  for (const Tensor& weight : tower_.program.weights) bytes += weight.bytes();
  const bool on_host = device_.description().id == "cpu";
  try {
    if (on_host || device_.free_memory() >= bytes) runner_ = device_.load(tower_.program, precision_);
  } catch (const Error& error) {
    if (on_host || error.kind() != ErrorKind::kOutOfMemory) throw;
  }
  if (runner_) return;
  log_info("{} has no room for the vision tower, which runs on the CPU", device_.description().id);
  host_ = open_device("cpu", {.threads = threads_}).device;
  runner_ = host_->load(tower_.program, precision_);
}

bool Vision::unload() {
  if (!runner_ || host_) return false;
  runner_.reset();
  for (Work& work : queue_) work.pass.reset();
  return true;
}

// On a GPU, parts are several times slower, as their rows pass through the host.
int64_t Vision::budget(const Work& work, bool shared) const {
  const DeviceKind kind = (host_ ? *host_ : device_).description().kind;
  if (kind >= DeviceKind::kSoftwareGpu) return kHostTowerStep;
  if (work.is_cramped || (shared && kind == DeviceKind::kIntegratedGpu)) return kIntegratedTowerStep;
  return shared ? kDiscreteTowerStep : std::numeric_limits<int64_t>::max();
}

// The lowest that no other pass has.
void Vision::give_pages(Work& work) {
  work.pages.clear();
  std::set<int> taken;
  for (const Work& other : queue_)
    if (other.pass) taken.insert(other.pages.begin(), other.pages.end());
  for (int page = 0, count = work.pass->pages(); std::ssize(work.pages) < count; ++page)
    if (!taken.contains(page)) work.pages.push_back(page);
  runner_->grow_cache(work.pages.back() + 1);
}

// The newest stays whatever its size.
void Vision::keep(std::shared_ptr<Encoding> encoding) {
  kept_.push_front(std::move(encoding));
  int64_t bytes = 0;
  for (const auto& it : kept_) bytes += it->bytes();
  for (; kept_.size() > 1 && (bytes > kMostKeptBytes || kept_.size() > kMostKeptImages); kept_.pop_back())
    bytes -= kept_.back()->bytes();
}

}  // namespace plancha::engine
