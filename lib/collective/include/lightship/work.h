#pragma once

#include <coroutine>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace lightship {

namespace collective {
class Promise;
}

// The result of a collective that may still be running. There is no null Work, not even after a
// move, and every Work completes. Copies share the result. Thread-safe.
//
// Until it completes, the collective owns its tensors: dropping the Work does not cancel it.
// After a failure the outputs hold unspecified values.
//
//   Unavailable, Aborted   A peer failed, or the step was aborted. Go on to ShouldCommit.
//   FailedPrecondition     The ranks disagree on the collective, or there is no quorum to run it.
//   InvalidArgument        The caller passed a bad tensor or argument.
//   ResourceExhausted      Too many collectives are in flight, or memory or threads ran out.
//   Cancelled              The Manager was closed.
class [[nodiscard]] Work {
 public:
  // A Work that has already completed with `result`.
  explicit Work(absl::Status result = absl::OkStatus());
  Work(const Work&) = default;
  Work& operator=(const Work&) = default;

  // Whether Wait would return at once.
  bool done() const;

  // Blocks until the collective completes.
  absl::Status Wait() const;

  // Blocks for at most `timeout`. Returns nothing if the collective is still running.
  std::optional<absl::Status> WaitFor(absl::Duration timeout) const;

  // Runs `next` with the result, and returns a Work that completes after it, with the same result
  // (or Internal, if `next` throws). `next` runs on the caller's thread if this Work is already
  // done. Otherwise it runs on the group's continuation thread, one at a time, in order of
  // completion. It may start and wait for collectives and call any method of the Manager except
  // Close, but while it blocks, later continuations of the group wait.
  //
  // If that thread cannot start, this call waits and runs `next` itself. With no memory to keep
  // `next`, it waits and returns ResourceExhausted.
  Work Then(std::function<void(const absl::Status&)> next) const;

  // `co_await work` gives the result. The coroutine resumes where a continuation would run.
  bool await_ready() const { return done(); }
  bool await_suspend(std::coroutine_handle<> coroutine) const;
  absl::Status await_resume() const { return Wait(); }

 private:
  friend class collective::Promise;
  struct State;
  explicit Work(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace lightship
