#pragma once

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "lightship/work.h"

namespace lightship::collective {

// Runs users' continuations in order, on one thread that starts when first needed, so that a slow
// or blocking one never holds up a transfer. Thread-safe. The destructor runs what is queued, and
// may be called from a continuation.
class ContinuationThread {
 public:
  ContinuationThread();
  ~ContinuationThread();

  ContinuationThread(const ContinuationThread&) = delete;
  ContinuationThread& operator=(const ContinuationThread&) = delete;

  void Post(std::function<void()> task);

  class Queue;

 private:
  friend class Promise;
  std::shared_ptr<Queue> queue_;
};

// The producing side of a Work. Copies share the result; if the last one is destroyed before
// Complete, the result is Cancelled. Thread-safe.
class Promise {
 public:
  // Does not keep `continuations` alive. If it is gone, they get a short-lived thread instead.
  explicit Promise(const std::shared_ptr<ContinuationThread>& continuations);

  Work work() const;

  // Wakes the waiters and posts the continuations. Runs no user code. The first call wins.
  void Complete(absl::Status result) const;

 private:
  std::shared_ptr<Work::State> state_;
};

}  // namespace lightship::collective
