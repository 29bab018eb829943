#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"
#include "lib/collective/continuation_queue.h"
#include "lightship/work.h"

namespace lightship {

// What the copies of a Work and their Promise share: the result, and the continuations that wait
// for it. Thread-safe.
struct [[gnu::visibility("hidden")]] Work::State : std::enable_shared_from_this<State> {
 public:
  using Queue = collective::ContinuationQueue;

  // A state that is already complete.
  explicit State(absl::Status result) : result_(std::move(result)) {}
  // An unfinished state, whose continuations will be posted to `queue`.
  explicit State(std::shared_ptr<Queue> queue) : queue_(std::move(queue)) {}

  // Null if the Work was complete from the start.
  const std::shared_ptr<Queue>& queue() const { return queue_; }

  // Wakes the waiters and posts the continuations. The first call wins.
  void Complete(absl::Status result);

  // Keeps `task` to be posted on completion. Returns false, and keeps nothing, if that is past.
  // If no thread can be had for the task, this waits until it is.
  bool Defer(std::function<void()> task);

  bool done();
  absl::Status Wait();
  // Returns nothing if `deadline` comes first.
  std::optional<absl::Status> WaitUntil(Time deadline);

 private:
  const std::shared_ptr<Queue> queue_;
  base::Mutex mutex_;
  base::CondVar completed_;
  std::optional<absl::Status> result_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> continuations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship
