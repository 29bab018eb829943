#pragma once

#include <optional>

#include "lib/base/mutex.h"

namespace lightship::collective {

// Lets one of a rank's groups use NCCL at a time. Communicators on one GPU can deadlock if ranks
// launch them in different orders, and our groups have no common order. So a group launches only
// once all its ranks hold their NcclLock, and otherwise they all release it and try again.
//
// A group waits for a holder that is running, which needs no other lock, or for one of lower
// priority. So no wait is part of a cycle, and the highest priority gets through. Thread-safe.
class NcclLock {
 public:
  // Blocks until the lock is free and takes it, or returns false if a group of higher priority
  // holds it and is not running yet. Each group has a priority of its own.
  bool Acquire(int priority) {
    const base::MutexLock lock(mutex_);
    changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !holder_ || (!running_ && *holder_ > priority);
    });
    if (holder_) return false;
    holder_ = priority;
    return true;
  }

  // The holder calls this once all the ranks of its group hold their locks.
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
