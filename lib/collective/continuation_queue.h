#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "lib/collective/promise.h"

namespace lightship::collective {

// Runs a user's code, and turns what it throws into Internal.
absl::Status RunContinuation(const std::function<void()>& continuation);

// The inside of a ContinuationThread. Unfinished Works share it, and may outlive its owner.
class ContinuationThread::Queue : public std::enable_shared_from_this<Queue> {
 public:
  // After Close, a thread is started that ends once it has nothing left to run.
  void Post(std::function<void()> task);

  // Waits for the queued tasks, unless called from one.
  void Close();

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::thread thread_;
  bool running_ = false;
  bool closed_ = false;
};

}  // namespace lightship::collective
