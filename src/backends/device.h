#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "plan/batch.h"
#include "plan/program.h"

// What a back end implements.
namespace plancha {

enum class Precision {
  kAuto,     // weights, matrix inputs and the cache may be 16-bit; inputs 8-bit beside quantised weights
  kFloat32,  // nothing is narrowed
};

enum class DeviceKind { kDiscreteGpu, kIntegratedGpu, kSoftwareGpu, kCpu };  // best first

struct DeviceDescription {
  std::string id;  // as --device takes it: "cpu", "vulkan:0"
  std::string name;
  DeviceKind kind;
  std::string driver;
  std::vector<std::string> tiers;  // the kernel sets that it can run; the last is in use
  int64_t memory = 0;
  int step_rows = 512;  // token rows in a step that keep the device busy; more are allowed
  std::string details;  // its limits, features and quirks, for a bug report
};

/// On a GPU an encoder's steps are this many times longer: its rows are narrow, and no stream waits behind
/// them.
constexpr int encoder_rows_factor(int width) { return width <= 1024 ? 8 : 4; }

struct OpTime {
  std::string name;  // the op and its shape; ops of one name are summed
  int64_t calls = 0;
  double seconds = 0;
};

/// A program loaded on a device, with its cache. For one thread at a time.
/// After an Error of kind kDevice the runner and its device are of no further use.
class Runner {
 public:
  static constexpr int kStepsInFlight = 2;

  virtual ~Runner() = default;
  virtual int64_t page_bytes() const = 0;
  /// The pages that one copy of a sequence's state takes; 0 for a program with no state layers.
  virtual int state_pages() const { return 0; }
  /// Makes pages [0, pages) usable, keeping what they hold; steps may be in flight. Throws kOutOfMemory,
  /// with the runner still usable, if they do not fit. A new page's contents are undefined.
  virtual void grow_cache(int pages) = 0;
  /// Queues a step. At most kStepsInFlight may await their wait().
  virtual void submit(Batch batch) = 0;
  /// The result of the oldest step in flight.
  virtual StepResult wait() = 0;
  /// Returns the times gathered since the last call, and turns gathering on or off. With no step in flight.
  virtual std::vector<OpTime> profile(bool enabled) = 0;
  /// Measures ways to run the program and keeps the fastest for later loads; returns how many kernels it
  /// chose. With no step in flight; what the cache held is lost.
  virtual int tune() { return 0; }
};

class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceDescription& description() const = 0;
  virtual int64_t free_memory() const = 0;
  /// Each call of the result measures the bytes a second that the device reads from its memory. It keeps the
  /// memory that it reads, and may outlive the device.
  virtual std::function<double()> bandwidth_probe() = 0;
  /// Uploads the weights. The runner may outlive the device and the program.
  virtual std::unique_ptr<Runner> load(const Program& program, Precision precision) = 0;
};

}  // namespace plancha
