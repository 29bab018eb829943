#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "absl/status/status.h"
#include "lib/base/mutex.h"

namespace lightship::collective {

// Runs a user's code, and turns what it throws into Internal.
absl::Status RunContinuation(const std::function<void()>& continuation);

// The tasks and the thread behind a ContinuationThread. It is a separate object because unfinished
// Works share it, and they may outlive the ContinuationThread. Thread-safe.
class ContinuationQueue : public std::enable_shared_from_this<ContinuationQueue> {
 public:
  // Starts the thread ahead of Post, which has to end the process if it cannot.
  absl::Status Start();

  // Queues a task. After Close, this starts a thread that ends once it has nothing left to run.
  void Post(std::function<void()> task);

  // Waits for the queued tasks, unless called from one.
  void Close();

 private:
  absl::Status StartLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();

  // Blocks for the next task. Returns nothing once the queue is closed and empty, and the thread
  // must then end.
  std::optional<std::function<void()>> Next();

  base::Mutex mutex_;
  base::CondVar changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::collective
