#include "lightship/work.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/continuation_queue.h"
#include "lib/collective/promise.h"

namespace lightship {

struct [[gnu::visibility("hidden")]] Work::State : std::enable_shared_from_this<State> {
  using Queue = collective::ContinuationThread::Queue;

  explicit State(absl::Status status) : result(std::move(status)) {}
  explicit State(std::shared_ptr<Queue> queue) : queue(std::move(queue)) {}

  void Complete(absl::Status status) {
    {
      const base::MutexLock lock(mutex);
      if (result) return;
      result = std::move(status);
      // Under the lock, so that they are queued before anybody can see the result.
      for (std::function<void()>& task : continuations) queue->Post(std::move(task));
      continuations.clear();
    }
    completed.NotifyAll();
  }

  // False, and keeps nothing, if the result is already in.
  bool Defer(std::function<void()> task) {
    const base::MutexLock lock(mutex);
    if (!result) continuations.push_back(std::move(task));
    return !result;
  }

  const std::shared_ptr<Queue> queue;  // Null if the Work was born complete.
  base::Mutex mutex;
  base::CondVar completed;
  std::optional<absl::Status> result ABSL_GUARDED_BY(mutex);
  std::vector<std::function<void()>> continuations ABSL_GUARDED_BY(mutex);
};

Work::Work(absl::Status result) : state_(std::make_shared<State>(std::move(result))) {}

Work::Work(std::shared_ptr<State> state) : state_(std::move(state)) {}

bool Work::done() const {
  const base::MutexLock lock(state_->mutex);
  return state_->result.has_value();
}

absl::Status Work::Wait() const {
  const base::MutexLock lock(state_->mutex);
  base::Await(
      state_->completed, state_->mutex,
      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) { return state_->result.has_value(); });
  return *state_->result;
}

std::optional<absl::Status> Work::WaitFor(absl::Duration timeout) const {
  // Much more than a century would overflow the clock.
  timeout = std::clamp(timeout, absl::ZeroDuration(), absl::Hours(24 * 365 * 100));
  const base::MutexLock lock(state_->mutex);
  state_->completed.WaitUntil(
      state_->mutex, Clock::now() + absl::ToChronoNanoseconds(timeout),
      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) { return state_->result.has_value(); });
  return state_->result;
}

Work Work::Then(std::function<void(const absl::Status&)> next) const {
  auto after = std::make_shared<State>(state_->queue);
  // Shared, so that the user's captures are neither copied nor destroyed under a lock.
  auto run = std::make_shared<std::function<void()>>([self = *this, after, next = std::move(next)] {
    const absl::Status result = self.Wait();
    const absl::Status thrown = collective::RunContinuation([&] { next(result); });
    after->Complete(thrown.ok() ? result : thrown);
  });
  if (!state_->Defer([run] { (*run)(); })) (*run)();
  return Work(std::move(after));
}

bool Work::await_suspend(std::coroutine_handle<> coroutine) const {
  // Once deferred, the coroutine may resume and destroy this Work at any moment.
  const std::shared_ptr<State> state = state_;
  return state->Defer([coroutine] { coroutine.resume(); });
}

namespace collective {

Promise::Promise(const std::shared_ptr<ContinuationThread>& continuations) {
  auto state = std::make_shared<Work::State>(continuations->queue_);
  // A count of its own, which only Promises hold, tells when nobody can complete the Work any more.
  state_ = std::shared_ptr<Work::State>(state.get(), [state](Work::State*) {
    if (!Work(state).done()) state->Complete(absl::CancelledError("the collective was abandoned"));
  });
}

Work Promise::work() const { return Work(state_->shared_from_this()); }

void Promise::Complete(absl::Status result) const { state_->Complete(std::move(result)); }

}  // namespace collective
}  // namespace lightship
