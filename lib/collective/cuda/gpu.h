#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/mutex.h"
#include "lib/collective/cuda/api.h"
#include "lightship/tensor.h"

namespace lightship::collective::cuda {

class Gpu;
class Stream;

// Calls `done` until it returns true or an error. It spins at first, and then backs off.
absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& done);

// A point in a stream. Copying and destroying one call no CUDA.
class Event {
 public:
  // Whether the GPU has passed it.
  absl::StatusOr<bool> Reached() const;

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
  // Makes the GPU current on this thread, and then puts back what was.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool pushed_;
  };

  // The first call for a GPU compiles the kernels for it. InvalidArgument for a bad index.
  static absl::StatusOr<Gpu*> Get(int index);

  const Driver& driver() const { return driver_; }
  Device device() const { return {Device::Kind::kCuda, index_}; }
  CUfunc_st* map_kernel() const { return map_kernel_; }
  CUfunc_st* fold_kernel() const { return fold_kernel_; }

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

 private:
  Gpu(const Driver& driver, int index) : driver_(driver), index_(index) {}
  absl::Status Open();

  const Driver& driver_;
  const int index_;
  CUctx_st* context_ = nullptr;
  CUfunc_st* map_kernel_ = nullptr;
  CUfunc_st* fold_kernel_ = nullptr;
  Stream* shared_stream_ = nullptr;

  base::Mutex mutex_;
  std::vector<CUevent_st*> spare_events_ ABSL_GUARDED_BY(mutex_);
  std::multimap<size_t, void*> spare_pinned_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::collective::cuda
