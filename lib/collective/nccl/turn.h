#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

namespace lightship::collective {

// The right to use NCCL, which a rank's groups share. Communicators on one GPU can deadlock if
// ranks launch them in different orders, and our groups have no common order. So a group launches
// only once all its ranks hold their turn, and otherwise they all let go and try again.
//
// A group waits for a holder that is running, which needs no other turn, or for one of lower
// priority. So no wait is part of a circle, and the highest priority gets through. Thread-safe.
class Turn {
 public:
  // Each group has a priority of its own. False if the holder's is higher.
  bool Take(int priority) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !holder_ || (!running_ && *holder_ > priority); });
    if (holder_) return false;
    holder_ = priority;
    return true;
  }

  // All the holder's ranks have their turn.
  void Start() {
    const std::lock_guard lock(mutex_);
    running_ = true;
  }

  // Does nothing, and returns false, unless that group is the holder.
  bool Release(int priority) {
    const std::lock_guard lock(mutex_);
    if (holder_ != priority) return false;
    holder_.reset();
    running_ = false;
    changed_.notify_all();
    return true;
  }

  void AwaitNoneRunning() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !running_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<int> holder_;
  bool running_ = false;
};

}  // namespace lightship::collective
