#include "lib/base/compute_timer.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace lightship::base {
namespace {

thread_local int open_waits = 0;
thread_local Duration waited_by_thread{};
std::atomic<Time> gpu_busy_at{Time::min()};

}  // namespace

ComputeTimer::Waiting::Waiting() { ++open_waits; }

ComputeTimer::Waiting::~Waiting() {
  if (--open_waits > 0) return;
  const Time since = std::max(since_, gpu_busy_at.load());
  waited_by_thread += Clock::now() - since;
}

void ComputeTimer::NoteGpuBusy() { gpu_busy_at = Clock::now(); }

Duration ComputeTimer::Lap() {
  const Time now = Clock::now();
  const Duration passed = now - std::exchange(at_, now);
  const Duration waited = waited_by_thread - std::exchange(waited_, waited_by_thread);
  const std::thread::id thread = std::this_thread::get_id();
  if (std::exchange(thread_, thread) != thread) return {};
  return std::max(passed - waited, Duration());
}

}  // namespace lightship::base
