#pragma once

#include <type_traits>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// Lets background threads use the trainer's memory until the trainer needs it back. Thread-safe.
class Gate {
 public:
  // Returns what `use` returns, or Cancelled without calling it once Close has been called.
  template <typename Use>
  std::invoke_result_t<Use> Pass(Use use) {
    if (!Enter()) return absl::CancelledError("the round is over");
    const absl::Cleanup leave = [this] { Leave(); };
    return use();
  }

  // Blocks until no call of Pass is using the memory.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_) {
    const base::MutexLock lock(mutex_);
    closed_ = true;
    empty_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return inside_ == 0; });
  }

 private:
  bool Enter() ABSL_LOCKS_EXCLUDED(mutex_) {
    const base::MutexLock lock(mutex_);
    if (!closed_) ++inside_;
    return !closed_;
  }

  void Leave() ABSL_LOCKS_EXCLUDED(mutex_) {
    const base::MutexLock lock(mutex_);
    if (--inside_ == 0 && closed_) empty_.NotifyAll();
  }

  base::Mutex mutex_;
  base::CondVar empty_;
  int inside_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
