#include "lightship/work.h"

#include <algorithm>
#include <new>
#include <utility>

#include "lib/base/clock.h"
#include "lib/base/resources.h"
#include "lib/collective/continuation_queue.h"
#include "lib/collective/work_state.h"

namespace lightship {

Work::Work(absl::Status result) : state_(std::make_shared<State>(std::move(result))) {}

Work::Work(std::shared_ptr<State> state) : state_(std::move(state)) {}

bool Work::done() const { return state_->done(); }

absl::Status Work::Wait() const { return state_->Wait(); }

std::optional<absl::Status> Work::WaitFor(absl::Duration timeout) const {
  // Much more than a century would overflow the clock.
  timeout = std::clamp(timeout, absl::ZeroDuration(), absl::Hours(24 * 365 * 100));
  return state_->WaitUntil(Clock::now() + absl::ToChronoNanoseconds(timeout));
}

Work Work::Then(std::function<void(const absl::Status&)> next) const {
  try {
    auto after = std::make_shared<State>(state_->queue());
    // Shared, so that the user's captures are neither copied nor destroyed under a lock.
    auto run =
        std::make_shared<std::function<void()>>([self = *this, after, next = std::move(next)] {
          const absl::Status result = self.Wait();
          const absl::Status thrown = collective::RunContinuation([&] { next(result); });
          after->Complete(thrown.ok() ? result : thrown);
        });
    if (!state_->Defer([run] { (*run)(); })) (*run)();
    return Work(std::move(after));
  } catch (const std::exception& error) {
    const absl::Status failure = base::StatusOfException(error);
    Wait().IgnoreError();  // A Work that has completed says that the tensors are free.
    return Work(failure);
  }
}

bool Work::await_suspend(std::coroutine_handle<> coroutine) const {
  // Once deferred, the coroutine may resume and destroy this Work at any moment.
  const std::shared_ptr<State> state = state_;
  try {
    return state->Defer([coroutine] { coroutine.resume(); });
  } catch (const std::bad_alloc&) {
    return false;  // await_resume then blocks for the result.
  }
}

}  // namespace lightship
