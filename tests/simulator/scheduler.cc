#include "tests/simulator/scheduler.h"

#include <algorithm>

namespace lightship::sim {

void Scheduler::At(Time time, Process* owner, std::function<void()> action) {
  if (free_slots_.empty()) {
    free_slots_.push_back(slots_.size());
    slots_.emplace_back();
  }
  const size_t slot = free_slots_.back();
  free_slots_.pop_back();
  slots_[slot] = std::move(action);
  heap_.push_back({std::max(time, now_), ++scheduled_, owner, slot});
  std::push_heap(heap_.begin(), heap_.end(), std::greater());
}

void Scheduler::Freeze(Process& process, Duration length) {
  ++process.freezes_;
  After(length, nullptr, [&process] {
    --process.freezes_;
    for (auto& action : std::exchange(process.missed_, {})) Run(&process, std::move(action));
  });
}

void Scheduler::RunFor(Duration length) {
  const Time end = now_ + length;
  while (!heap_.empty() && heap_.front().time <= end) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    const Entry entry = heap_.back();
    heap_.pop_back();
    now_ = entry.time;
    free_slots_.push_back(entry.slot);
    Run(entry.owner, std::move(slots_[entry.slot]));
  }
  now_ = end;
}

void Scheduler::Run(Process* owner, std::function<void()> action) {
  if (owner != nullptr && owner->freezes_ > 0) {
    owner->missed_.push_back(std::move(action));
  } else if (owner == nullptr || owner->alive_) {
    action();
  }
}

}  // namespace lightship::sim
