#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "lib/collective/continuation_queue.h"

namespace lightship::collective {

// Runs users' continuations in order, on one thread that starts when first needed, so that a slow
// or blocking one never holds up a transfer. Thread-safe. The destructor runs what is queued, and
// may be called from a continuation.
class ContinuationThread {
 public:
  ContinuationThread() = default;
  ContinuationThread(const ContinuationThread&) = delete;
  ContinuationThread& operator=(const ContinuationThread&) = delete;
  ~ContinuationThread() { queue_->Close(); }

  void Post(std::function<void()> task) { queue_->Post(std::move(task)); }

 private:
  friend class Promise;
  const std::shared_ptr<ContinuationQueue> queue_ = std::make_shared<ContinuationQueue>();
};

}  // namespace lightship::collective
