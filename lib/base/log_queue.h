#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <string>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"

namespace lightship::base {

// A bounded queue of log lines, which one writer thread empties. Thread-safe.
class LogQueue {
 public:
  struct Line {
    std::chrono::system_clock::time_point time;
    LogLevel level = LogLevel::kInfo;
    std::string text;
  };

  // Queues a line, or drops it if the queue is full. Never waits for the writer. Returns true if
  // the writer was idle.
  bool Add(Line line);

  // Blocks until there is a line for the writer. The line that it took before now counts as
  // written.
  Line Take();

  // Waits until all has been written, or for `limit`.
  void Flush(Duration limit);

 private:
  Mutex mutex_;
  CondVar changed_;
  std::deque<Line> lines_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lightship::base
