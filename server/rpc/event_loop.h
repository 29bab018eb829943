#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "lib/base/clock.h"
#include "lib/base/mutex.h"

namespace grpc {
class Alarm;
class ServerCompletionQueue;
}  // namespace grpc

namespace lightship::server {

// Runs gRPC's completions and other threads' tasks on one thread, so that they need no locks.
class EventLoop {
 public:
  // Every tag given to the queue points at one of these.
  using Completion = std::function<void(bool ok)>;

  explicit EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue);

  // No operation may be in flight. Tasks that have not run are dropped.
  ~EventLoop();

  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }

  // Runs one completion, or returns false at the deadline. Sockets are polled only when no
  // completion is waiting.
  bool RunOne(Time deadline);

  // Has RunOne call `task`. Tasks run in order. The only call that is safe from any thread.
  void Post(std::function<void()> task);

 private:
  void RunTasks();

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const std::unique_ptr<grpc::Alarm> alarm_;
  Completion on_alarm_ = [this](bool) { RunTasks(); };
  base::Mutex mutex_;
  // The alarm is set whenever this is not empty.
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::server
