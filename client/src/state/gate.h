#pragma once

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "lib/base/mutex.h"

namespace lightship::client {

// Lets background threads use the trainer's memory until the trainer needs it back. Thread-safe.
class Gate {
 public:
  // Returns what `use` returns, or Cancelled without calling it once Close has been called.
  template <typename Use>
  auto Pass(Use use) ABSL_LOCKS_EXCLUDED(mutex_) -> decltype(use()) {
    {
      const base::MutexLock lock(mutex_);
      if (closed_) return absl::CancelledError("the round is over");
      ++inside_;
    }
    const absl::Cleanup leave = [this] {
      const base::MutexLock lock(mutex_);
      if (--inside_ == 0 && closed_) empty_.NotifyAll();
    };
    return use();
  }

  // Blocks until no call of Pass is using the memory.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_) {
    const base::MutexLock lock(mutex_);
    closed_ = true;
    empty_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return inside_ == 0; });
  }

 private:
  base::Mutex mutex_;
  base::CondVar empty_;
  int inside_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::client
