#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/clock.h"

namespace lightship::sim {

// A set of machines, one bit each.
using Machines = uint64_t;

// Something that can be frozen or killed. It must outlive the scheduler's last step.
class Process {
 public:
  Process(std::string name, Machines machine) : name_(std::move(name)), machine_(machine) {}
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  virtual ~Process() = default;

  const std::string& name() const { return name_; }
  Machines machine() const { return machine_; }
  bool alive() const { return alive_; }
  bool frozen() const { return freezes_ > 0; }

 protected:
  void MarkDead() { alive_ = false; }

 private:
  friend class Scheduler;

  std::string name_;
  Machines machine_;
  bool alive_ = true;
  int freezes_ = 0;
  std::vector<std::function<void()>> missed_;
};

// Simulated time. Actions run in order of time, and then of scheduling.
class Scheduler {
 public:
  Time now() const { return now_; }

  // The action waits while `owner` is frozen, and is dropped if it has died. `owner` may be null.
  void At(Time time, Process* owner, std::function<void()> action);
  void After(Duration delay, Process* owner, std::function<void()> action) {
    At(now_ + delay, owner, std::move(action));
  }

  void Freeze(Process& process, Duration length);

  void RunFor(Duration length);

 private:
  struct Entry {
    Time time;
    uint64_t order = 0;
    Process* owner = nullptr;
    size_t slot = 0;

    bool operator>(const Entry& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };

  static void Run(Process* owner, std::function<void()> action);

  Time now_;
  uint64_t scheduled_ = 0;
  // The actions lie apart from the heap, so that it moves only plain words.
  std::vector<Entry> heap_;
  std::vector<std::function<void()>> slots_;
  std::vector<size_t> free_slots_;
};

}  // namespace lightship::sim
