#include "lib/collective/continuation_queue.h"

#include <cxxabi.h>

#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::collective {

absl::Status RunContinuation(const std::function<void()>& continuation) {
  try {
    continuation();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::InternalError(
        absl::StrCat("a continuation threw: ", base::Printable(error.what(), 1024)));
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_exit, which is how an exiting Python ends threads. Stopping it would abort.
#endif
  } catch (...) {
    return absl::InternalError("a continuation threw something that is not a std::exception");
  }
}

absl::Status ContinuationQueue::Start() {
  const base::MutexLock lock(mutex_);
  return StartLocked();
}

absl::Status ContinuationQueue::StartLocked() {
  if (running_) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      thread_, base::StartThread("lightship-then", [self = shared_from_this()] { self->Run(); }));
  running_ = true;
  if (closed_) thread_.detach();
  return absl::OkStatus();
}

void ContinuationQueue::Post(std::function<void()> task) {
  const base::MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.NotifyOne();
  if (const absl::Status started = StartLocked(); !started.ok()) base::ExitBecause(started);
}

void ContinuationQueue::Close() {
  std::thread thread;
  {
    const base::MutexLock lock(mutex_);
    closed_ = true;
    changed_.NotifyOne();
    thread = std::move(thread_);
  }
  if (thread.get_id() == std::this_thread::get_id()) thread.detach();
  if (thread.joinable()) thread.join();
}

// A task is destroyed outside the lock too, because its captures may call Post or Close as they go.
void ContinuationQueue::Run() {
  while (const std::optional<std::function<void()>> task = Next()) {
    if (const absl::Status status = RunContinuation(*task); !status.ok()) {
      base::Log(base::LogLevel::kError, status.message());
    }
  }
}

std::optional<std::function<void()>> ContinuationQueue::Next() {
  const base::MutexLock lock(mutex_);
  changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return closed_ || !tasks_.empty();
  });
  if (tasks_.empty()) {
    running_ = false;
    return std::nullopt;
  }
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace lightship::collective
