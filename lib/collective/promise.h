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

  void Post(std::function<void()> task);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

// The producing side of a Work. Copies share the result. Thread-safe.
class Promise {
 public:
  explicit Promise(std::shared_ptr<ContinuationThread> continuations);

  Work work() const;

  // Wakes the waiters and posts the continuations. Runs no user code. The first call wins.
  void Complete(absl::Status result) const;

 private:
  std::shared_ptr<Work::State> state_;
};

}  // namespace lightship::collective
