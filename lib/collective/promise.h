#pragma once

#include <memory>

#include "absl/status/status.h"
#include "lib/collective/continuation_thread.h"
#include "lightship/work.h"

namespace lightship::collective {

// The producing side of a Work. Copies share the result; if the last one is destroyed before
// Complete, the result is Cancelled. Thread-safe.
class Promise {
 public:
  // Does not keep `continuations` alive. If it is gone, continuations run on a short-lived thread.
  explicit Promise(const std::shared_ptr<ContinuationThread>& continuations);

  Work work() const;

  // Wakes the waiters and posts the continuations. Runs no user code. The first call wins.
  void Complete(absl::Status result) const;

 private:
  std::shared_ptr<Work::State> state_;
};

}  // namespace lightship::collective
