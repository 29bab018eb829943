#include "lib/base/log_queue.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace lightship::base {
namespace {
constexpr size_t kMostQueuedLogBytes = 1 << 20;
}

bool LogQueue::Add(Line line) {
  const MutexLock lock(mutex_);
  // Dropping goes on until the queue has emptied, so that the warning about dropped lines appears
  // in their place. Errors have room of their own, since the last may say why the process ended.
  const bool full = line.level == LogLevel::kError ? bytes_ >= 2 * kMostQueuedLogBytes
                                                   : dropped_ > 0 || bytes_ >= kMostQueuedLogBytes;
  if (full) {
    ++dropped_;
    return false;
  }
  bytes_ += sizeof line + line.text.size();
  lines_.push_back(std::move(line));
  changed_.NotifyAll();
  return lines_.size() == 1 && !writing_;
}

LogQueue::Line LogQueue::Take() {
  const MutexLock lock(mutex_);
  writing_ = false;
  changed_.NotifyAll();
  changed_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !lines_.empty() || dropped_ > 0;
  });
  writing_ = true;
  if (lines_.empty()) {
    return {std::chrono::system_clock::now(), LogLevel::kWarning,
            absl::StrCat(std::exchange(dropped_, 0),
                         " lines were dropped here, as standard error was read too slowly")};
  }
  Line line = std::move(lines_.front());
  lines_.pop_front();
  bytes_ -= sizeof line + line.text.size();
  return line;
}

void LogQueue::Flush(Duration limit) {
  const MutexLock lock(mutex_);
  changed_.WaitUntil(mutex_, Clock::now() + limit, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return lines_.empty() && dropped_ == 0 && !writing_;
  });
}

}  // namespace lightship::base
