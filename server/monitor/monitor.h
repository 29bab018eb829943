#pragma once

#include <cstdint>
#include <functional>
#include <thread>
#include <variant>
#include <vector>

#include "lib/base/mutex.h"
#include "server/monitor/history.h"

namespace lightship::monitor {

// Keeps readers of status and metrics away from the event loop, which decides commits. The loop
// only adds to an inbox, and does the same work however many readers there are. The monitor's own
// thread applies the inbox to the History.
class Monitor {
 public:
  Monitor();
  // Runs the tasks that have been posted.
  ~Monitor();

  // Only the event loop may call these four. None of them waits for a reader.
  void OnEvent(protocol::Event event, Time now);
  void OnStoreCall(const StoreCall& call, Time now);
  // Calls `take` for a snapshot a few times a second, and sooner after an event, but spends at most
  // a fiftieth of the loop's time on that.
  void OnTick(Time now, const std::function<Snapshot()>& take);
  // The events whose figures have become final since the last call.
  std::vector<v1::Event> TakeSettled();

  // Calls `reader` under a lock that the event loop never takes. From any other thread.
  template <typename Reader>
  auto Read(Reader reader) const {
    const base::MutexLock lock(history_mutex_);
    return reader(history_);
  }

  // Runs `task` on the monitor's thread. False if too many are waiting. Does not block.
  bool Post(std::function<void()> task);

 private:
  struct Input {
    std::variant<protocol::Event, Snapshot, StoreCall> what;
    Time at;
  };

  void Push(Input input);
  void Run();
  // Returns the events that they have settled.
  std::vector<v1::Event> ApplyInputs(std::vector<Input> inputs, uint64_t dropped);

  // Only the event loop uses these.
  bool changed_ = true;
  Time last_snapshot_ = Time::min();
  Duration least_gap_{};

  base::Mutex inbox_mutex_;
  base::CondVar wake_;
  std::vector<Input> inbox_ ABSL_GUARDED_BY(inbox_mutex_);
  uint64_t dropped_ ABSL_GUARDED_BY(inbox_mutex_) = 0;
  bool snapshot_waits_ ABSL_GUARDED_BY(inbox_mutex_) = false;
  std::vector<std::function<void()>> tasks_ ABSL_GUARDED_BY(inbox_mutex_);
  std::vector<v1::Event> settled_ ABSL_GUARDED_BY(inbox_mutex_);
  bool stopping_ ABSL_GUARDED_BY(inbox_mutex_) = false;

  mutable base::Mutex history_mutex_;
  History history_ ABSL_GUARDED_BY(history_mutex_);
  std::thread thread_;
};

}  // namespace lightship::monitor
