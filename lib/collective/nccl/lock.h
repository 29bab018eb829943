#pragma once

#include <optional>

#include "lib/base/mutex.h"

namespace lightship::collective {

// The right to use NCCL, which a rank's groups share. Communicators on one GPU can deadlock if
// ranks launch them in different orders, and our groups have no common order. So a group launches
// only once all its ranks hold their turn, and otherwise they all let go and try again.
//
// A group waits for a holder that is running, which needs no other turn, or for one of lower
// priority. So no wait is part of a circle, and the highest priority gets through. Thread-safe.
class NcclLock {
 public:
  // Each group has a priority of its own. False if the holder's is higher.
  bool Acquire(int priority) {
    const base::MutexLock lock(mutex_);
    changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !holder_ || (!running_ && *holder_ > priority);
    });
    if (holder_) return false;
    holder_ = priority;
    return true;
  }

  // All the holder's ranks have their turn.
  void MarkRunning() {
    const base::MutexLock lock(mutex_);
    running_ = true;
  }

  // Does nothing, and returns false, unless that group is the holder.
  bool Release(int priority) {
    const base::MutexLock lock(mutex_);
    if (holder_ != priority) return false;
    holder_.reset();
    running_ = false;
    changed_.NotifyAll();
    return true;
  }

  void AwaitNoneRunning() {
    const base::MutexLock lock(mutex_);
    changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !running_; });
  }

 private:
  base::Mutex mutex_;
  base::CondVar changed_;
  std::optional<int> holder_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::collective
