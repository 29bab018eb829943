#pragma once

#include <thread>

#include "lib/base/clock.h"

namespace lightship::base {

// Times a thread's own work: the time that passes, less what the thread spends in a Waiting scope.
// Not thread-safe, but for its static method.
class ComputeTimer {
 public:
  // While one exists, the thread that made it is blocked on other processes. They may nest.
  class Waiting {
   public:
    Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Time since_ = Clock::now();
  };

  // Says that this process's GPU is still computing. A trainer runs ahead of its GPU, so a wait
  // that is under way has so far been for its own work, and counts as that.
  static void NoteGpuBusy();

  // The calling thread's work since the last call. 0 for the first call, and if another thread made
  // the last one.
  Duration Lap();

 private:
  std::thread::id thread_;
  Time at_;
  Duration waited_{};
};

}  // namespace lightship::base
