#include "lib/collective/promise.h"

#include <utility>

#include "lib/collective/work_state.h"

namespace lightship::collective {

Promise::Promise(const std::shared_ptr<ContinuationThread>& continuations) {
  auto state = std::make_shared<Work::State>(continuations->queue_);
  // Promises share a second reference count. When it reaches zero, nobody can complete the Work any
  // more, so it is cancelled.
  state_ = std::shared_ptr<Work::State>(state.get(), [state](Work::State*) {
    if (!state->done()) state->Complete(absl::CancelledError("the collective was abandoned"));
  });
}

Work Promise::work() const { return Work(state_->shared_from_this()); }

void Promise::Complete(absl::Status result) const { state_->Complete(std::move(result)); }

}  // namespace lightship::collective
