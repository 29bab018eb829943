#include "lib/collective/cuda/gpu.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels_ptx.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/cuda/room.h"
#include "lib/collective/cuda/stream.h"

namespace lightship::collective::cuda {

absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& done) {
  using std::chrono::microseconds;
  const Time start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(const bool finished, done());
    if (finished) return absl::OkStatus();
    const Duration waited = Clock::now() - start;
    if (waited < microseconds(200)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Duration>(waited / 32, microseconds(1000)));
    }
  }
}

absl::StatusOr<bool> Event::Reached() const {
  const Gpu::Scope scope(*gpu_);
  const Driver& driver = gpu_->driver();
  const Result result = driver.query_event.call(handle());
  if (result == Result::kNotReady) return false;
  RETURN_IF_ERROR(StatusOf(driver, driver.query_event.name, result));
  return true;
}

absl::Status Event::Precede(void* stream) const {
  return gpu_->Call(&Driver::wait_event, static_cast<CUstream_st*>(stream), handle(), 0U);
}

// If the push fails, so does the call that follows, which reports it.
Gpu::Scope::Scope(const Gpu& gpu)
    : driver_(gpu.driver_), pushed_(driver_.push_context.call(gpu.context_) == Result::kSuccess) {
  driver_.swap_capture_mode.call(&capture_mode_);
}

Gpu::Scope::~Scope() {
  driver_.swap_capture_mode.call(&capture_mode_);
  CUctx_st* popped = nullptr;
  if (pushed_) driver_.pop_context.call(&popped);
}

absl::StatusOr<Gpu*> Gpu::Get(int index) {
  struct OpenGpus {
    base::Mutex mutex;
    std::map<int, Gpu*> gpus ABSL_GUARDED_BY(mutex);
  };
  static auto& open = *new OpenGpus;
  const base::MutexLock lock(open.mutex);
  if (const auto found = open.gpus.find(index); found != open.gpus.end()) return found->second;
  ASSIGN_OR_RETURN(const Driver* driver, LoadDriver());
  int count = 0;
  RETURN_IF_ERROR(
      StatusOf(*driver, driver->count_devices.name, driver->count_devices.call(&count)));
  if (index < 0 || index >= count) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no GPU ", index, "; this process sees ", count, ", numbered from 0"));
  }
  std::unique_ptr<Gpu> gpu(new Gpu(*driver, index));
  RETURN_IF_ERROR(base::Annotate(gpu->Open(), absl::StrCat("cannot use GPU ", index)));
  return open.gpus[index] = gpu.release();
}

// Loading a kernel can wait for the device, so all are loaded before any collective may be stuck.
absl::Status Gpu::Open() {
  int device = 0;
  RETURN_IF_ERROR(
      StatusOf(driver_, driver_.get_device.name, driver_.get_device.call(&device, index_)));
  RETURN_IF_ERROR(StatusOf(driver_, driver_.retain_context.name,
                           driver_.retain_context.call(&context_, device)));
  CUmod_st* module = nullptr;
  RETURN_IF_ERROR(Call(&Driver::load_module, &module, kKernelsPtx));
  for (size_t i = 0; const char* name : {"lightship_map", "lightship_fold", "lightship_hash"}) {
    RETURN_IF_ERROR(Call(&Driver::get_function, &kernels_[i++], module, name));
  }
  RETURN_IF_ERROR(Call(&Driver::get_uuid, reinterpret_cast<CUuuid_st*>(uuid_.data()), device));
  ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, Stream::Create(*this));
  shared_stream_ = stream.release();
  return absl::OkStatus();
}

absl::StatusOr<Event> Gpu::Mark(void* stream) {
  CUevent_st* handle = nullptr;
  if (const base::MutexLock lock(mutex_); !spare_events_.empty()) {
    handle = spare_events_.back();
    spare_events_.pop_back();
  }
  if (handle == nullptr) RETURN_IF_ERROR(Call(&Driver::create_event, &handle, kEventWithoutTiming));
  // A stream that was told to wait for an event is not affected by its being recorded again.
  Event event(*this, {handle, [this](CUevent_st* spare) {
                        const base::MutexLock lock(mutex_);
                        spare_events_.push_back(spare);
                      }});
  RETURN_IF_ERROR(Call(&Driver::record_event, handle, static_cast<CUstream_st*>(stream)));
  return event;
}

absl::StatusOr<std::shared_ptr<void>> Gpu::Pin(size_t bytes) {
  const size_t size = std::bit_ceil(std::max<size_t>(bytes, 64 << 10));
  void* memory = nullptr;
  if (const base::MutexLock lock(mutex_); spare_pinned_.contains(size)) {
    memory = spare_pinned_.extract(size).mapped();
  }
  if (memory == nullptr) {
    RETURN_IF_ERROR(Call(&Driver::allocate_pinned, &memory, size, kPortableHostMemory));
  }
  return std::shared_ptr<void>(memory, [this, size](void* spare) {
    const base::MutexLock lock(mutex_);
    spare_pinned_.emplace(size, spare);
  });
}

absl::Status Gpu::WithScratch(size_t bytes, absl::FunctionRef<absl::Status(void*)> use) {
  std::shared_ptr<void> memory;
  if (const base::MutexLock lock(mutex_); spare_scratch_.contains(bytes)) {
    memory = std::move(spare_scratch_.extract(bytes).mapped());
  }
  if (memory == nullptr) {
    ASSIGN_OR_RETURN(memory, AllocateMakingRoom(*shared_stream_, bytes));
  }
  absl::Status used = use(memory.get());
  const base::MutexLock lock(mutex_);
  spare_scratch_.emplace(bytes, std::move(memory));
  return used;
}

}  // namespace lightship::collective::cuda
