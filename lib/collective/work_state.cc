#include "lib/collective/work_state.h"

#include "lib/base/wait_hook.h"

namespace lightship {

void Work::State::Complete(absl::Status result) {
  {
    const base::MutexLock lock(mutex_);
    if (result_) return;
    result_ = std::move(result);
    // The continuations are posted under the lock, so before anybody can see the result.
    for (std::function<void()>& task : continuations_) queue_->Post(std::move(task));
    continuations_.clear();
  }
  completed_.NotifyAll();
}

bool Work::State::Defer(std::function<void()> task) {
  if (!done() && !queue_->Start().ok()) Wait().IgnoreError();
  const base::MutexLock lock(mutex_);
  if (!result_) continuations_.push_back(std::move(task));
  return !result_;
}

bool Work::State::done() {
  const base::MutexLock lock(mutex_);
  return result_.has_value();
}

absl::Status Work::State::Wait() {
  const base::MutexLock lock(mutex_);
  base::Await(completed_, mutex_,
              [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return result_.has_value(); });
  return *result_;
}

std::optional<absl::Status> Work::State::WaitUntil(Time deadline) {
  const base::ComputeTimer::Waiting waiting;
  const base::MutexLock lock(mutex_);
  completed_.WaitUntil(mutex_, deadline, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return result_.has_value();
  });
  return result_;
}

}  // namespace lightship
