#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/collective/cuda/api.h"
#include "lightship/tensor.h"

namespace lightship::collective::cuda {

class Gpu;
class Stream;

enum class Kernel : uint8_t { kMap, kFold, kHash };

// Calls `done` until it returns true or an error. It spins at first, and then backs off.
absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& done);

// A point in a stream. Copying and destroying one call no CUDA.
class Event {
 public:
  // Whether the GPU has passed it.
  absl::StatusOr<bool> Reached() const;

  // Makes the work that is queued on `stream` from now on wait for it. Does not block.
  absl::Status Precede(void* stream) const;

  CUevent_st* handle() const { return handle_.get(); }

 private:
  friend class Gpu;
  Event(const Gpu& gpu, std::shared_ptr<CUevent_st> handle)
      : gpu_(&gpu), handle_(std::move(handle)) {}

  const Gpu* gpu_;
  std::shared_ptr<CUevent_st> handle_;
};

// One GPU, through its primary context, which the CUDA runtime and so PyTorch use too. It lives as
// long as the process. Thread-safe.
//
// Any call to CUDA can block behind another thread's, so none is made under a lock that a heartbeat
// or a cancellation needs.
class Gpu {
 public:
  // Makes the GPU current on this thread, and then puts back what was. Meanwhile the thread's calls
  // do not disturb a CUDA graph that another thread is capturing.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool pushed_;
    int capture_mode_ = kRelaxedCapture;
  };

  // The first call for a GPU compiles the kernels for it. InvalidArgument for a bad index.
  static absl::StatusOr<Gpu*> Get(int index);

  const Driver& driver() const { return driver_; }
  Device device() const { return {Device::Kind::kCuda, index_}; }
  CUfunc_st* kernel(Kernel kernel) const { return kernels_[static_cast<size_t>(kernel)]; }
  // No other GPU has the same, on any machine.
  const std::array<char, kUuidBytes>& uuid() const { return uuid_; }

  // The stream for work that is not part of a collective.
  Stream& shared_stream() { return *shared_stream_; }

  template <typename Signature, typename... Arguments>
  absl::Status Call(Function<Signature> Driver::* entry, Arguments... arguments) const {
    const Scope scope(*this);
    return StatusOf(driver_, (driver_.*entry).name, (driver_.*entry).call(arguments...));
  }

  // Records an event after all that has been queued on `stream` so far.
  absl::StatusOr<Event> Mark(void* stream);

  // Allocates page-locked host memory. Once released it is kept for reuse, as freeing it would
  // synchronise the device.
  absl::StatusOr<std::shared_ptr<void>> Pin(size_t bytes);

  // Lends `use` some memory for work on the shared stream, which it must wait for. The memory is
  // kept for the next caller.
  absl::Status WithScratch(size_t bytes, absl::FunctionRef<absl::Status(void*)> use);

 private:
  Gpu(const Driver& driver, int index) : driver_(driver), index_(index) {}
  absl::Status Open();

  const Driver& driver_;
  const int index_;
  CUctx_st* context_ = nullptr;
  std::array<char, kUuidBytes> uuid_{};
  std::array<CUfunc_st*, 3> kernels_{};
  Stream* shared_stream_ = nullptr;

  base::Mutex mutex_;
  std::vector<CUevent_st*> spare_events_ ABSL_GUARDED_BY(mutex_);
  std::multimap<size_t, void*> spare_pinned_ ABSL_GUARDED_BY(mutex_);
  std::multimap<size_t, std::shared_ptr<void>> spare_scratch_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::collective::cuda
