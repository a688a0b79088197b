#pragma once

#include <memory>

#include "backends/gpu/schedule.h"
#include "backends/gpu/weights.h"

// What a GPU's API must give. All that is above it is written once.
namespace plancha::gpu {

class Buffer {
 public:
  virtual ~Buffer() = default;
  /// As kernels take it. No two buffers' ranges overlap.
  virtual Address address() const = 0;
  virtual int64_t bytes() const = 0;
  /// Null unless it is in host memory.
  virtual std::byte* mapped() const = 0;
};

struct Copy {
  const Buffer *from, *to;
  int64_t from_offset, to_offset, bytes;
};

/// Work for the device that is set up once. Each call does it, and waits for that.
using Job = std::function<void()>;

/// A device's memory. It is all that a back end with kernels of its own, as CUDA is, needs to give.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual int64_t largest_allocation() const = 0;
  /// Throws kOutOfMemory if there is no room.
  virtual std::shared_ptr<Buffer> allocate(int64_t bytes, Place place) = 0;
  /// Writes the parcels, whose targets lie in `blocks`, and waits for that.
  virtual void upload(const std::vector<Parcel>& parcels,
                      std::span<const std::shared_ptr<Buffer>> blocks) = 0;
  /// Sets a buffer's first few bytes, while no step is running.
  virtual void write(Buffer& buffer, std::span<const std::byte> bytes) = 0;
  /// Lets a copier read memory of the host's own, which starts on a page. Throws if the driver will not.
  virtual std::shared_ptr<Buffer> pin(std::span<std::byte> memory) = 0;
  /// From pinned memory to Place::kArrivals. It may run on any thread, and beside a step.
  virtual Job copier(std::vector<Copy> copies) = 0;
};

/// Dispatches that are recorded once and submitted again and again, one submission at a time.
class Commands {
 public:
  virtual ~Commands() = default;
  /// `addresses` has one for each of the schedule's buffers. It waits for the kernel to compile.
  virtual void dispatch(const Dispatch& dispatch, std::span<const Address> addresses) = 0;
  /// What follows sees what came before.
  virtual void barrier() = 0;
  /// A barrier at which a watchdog starts timing afresh.
  virtual void cut() = 0;
  /// Ends a leg, as finish() ends the last, and starts the next.
  virtual void pause() = 0;
  /// Notes the time when all before it has ended.
  virtual void stamp() = 0;
  /// Ends the recording. The host then sees what the dispatches write to its memory.
  virtual void finish() = 0;

  virtual void submit(int leg) = 0;
  /// Polling for the first `spin_seconds` saves the system's time to wake us.
  virtual void wait(double spin_seconds) = 0;
  /// Of the last submission, in seconds from the first.
  virtual std::vector<double> stamps() const = 0;
};

/// An API that runs the GLSL kernels. Safe from several threads; it must outlive what is made from it.
class Driver : public Memory {
 public:
  /// Starts compiling a schedule's kernels, with their constants: before all others if `urgent`.
  virtual void prepare(const Schedule& schedule, bool urgent) = 0;
  virtual std::unique_ptr<Commands> record(int stamps) = 0;
  /// Waits for all that was submitted. It ignores errors, as it is for tearing down.
  virtual void drain() = 0;
};

}  // namespace plancha::gpu
