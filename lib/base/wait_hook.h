#pragma once

#include <functional>

#include "lib/base/clock.h"
#include "lib/base/compute_timer.h"
#include "lib/base/mutex.h"

namespace lightship::base {

// While one exists, long waits on the thread that made it stop now and then to call `poll`. This is
// how an interpreter gets to run its signal handlers. The innermost one counts.
class WaitHook {
 public:
  static constexpr Duration kInterval = std::chrono::milliseconds(50);

  // `poll` returns false if the caller wants to give up. That ends only a wait that checks
  // `interrupted`; to end any other, `poll` must make the awaited operation fail. An empty function
  // turns polling off.
  explicit WaitHook(std::function<bool()> poll);
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;
  ~WaitHook();

  // These are about the calling thread.
  static bool interrupted();
  // When Poll is next due, or kNever.
  static Time due();
  // Calls `poll` if that is due. No mutex that it might need may be held.
  static void Poll();

 private:
  std::function<bool()> poll_;
  WaitHook* outer_;
  Time due_;
  bool interrupted_ = false;
};

// changed.Wait(mutex, done), but it lets go of the mutex now and then to poll the thread's hook.
// The wait does not count as the thread's own work.
template <typename Predicate>
void Await(CondVar& changed, Mutex& mutex, Predicate done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  const ComputeTimer::Waiting waiting;
  while (WaitHook::due() != kNever) {
    if (changed.WaitUntil(mutex, WaitHook::due(), done)) return;
    const MutexUnlock unlock(mutex);
    WaitHook::Poll();
  }
  changed.Wait(mutex, done);
}

}  // namespace lightship::base
