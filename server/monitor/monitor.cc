#include "server/monitor/monitor.h"

#include <algorithm>
#include <ctime>
#include <iterator>
#include <utility>

#include "absl/time/clock.h"
#include "lib/base/random.h"

namespace lightship::monitor {
namespace {

constexpr Duration kSnapshotInterval = std::chrono::milliseconds(200);
constexpr int kLoopTimePerSnapshotTime = 50;
// The inbox is polled, so that a commit costs the loop no wake-up call.
constexpr Duration kInboxInterval = std::chrono::milliseconds(50);
constexpr size_t kMostInputs = 1 << 16;
constexpr size_t kMostTasks = 64;

Duration ThreadCpuTime() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Monitor::Monitor() : history_(base::RandomId()), thread_([this] { Run(); }) {}

Monitor::~Monitor() {
  {
    const base::MutexLock lock(inbox_mutex_);
    stopping_ = true;
  }
  wake_.NotifyOne();
  thread_.join();
}

void Monitor::OnEvent(protocol::Event event, Time now) {
  changed_ = changed_ || event.kind != protocol::Event::Kind::kCommitted;
  Push({std::move(event), now});
}

void Monitor::OnStoreCall(const StoreCall& call, Time now) { Push({call, now}); }

void Monitor::OnTick(Time now, const std::function<Snapshot()>& take) {
  if (now < last_snapshot_ + std::max(least_gap_, changed_ ? Duration() : kSnapshotInterval))
    return;
  {
    // Snapshots can be large, so only one waits at a time.
    const base::MutexLock lock(inbox_mutex_);
    if (std::exchange(snapshot_waits_, true)) return;
  }
  const Duration before = ThreadCpuTime();
  Snapshot snapshot = take();
  snapshot.cpu_time = ThreadCpuTime() - before;
  least_gap_ = kLoopTimePerSnapshotTime * snapshot.cpu_time;
  last_snapshot_ = now;
  changed_ = false;
  const base::MutexLock lock(inbox_mutex_);
  inbox_.push_back({std::move(snapshot), now});
}

std::vector<v1::Event> Monitor::TakeSettled() {
  const base::MutexLock lock(inbox_mutex_);
  return std::exchange(settled_, {});
}

void Monitor::Push(Input input) {
  const base::MutexLock lock(inbox_mutex_);
  if (inbox_.size() < kMostInputs) {
    inbox_.push_back(std::move(input));
  } else {
    ++dropped_;
  }
}

bool Monitor::Post(std::function<void()> task) {
  {
    const base::MutexLock lock(inbox_mutex_);
    if (tasks_.size() == kMostTasks) return false;
    tasks_.push_back(std::move(task));
  }
  wake_.NotifyOne();
  return true;
}

void Monitor::Run() {
  for (bool stop = false; !stop;) {
    std::vector<Input> inputs;
    std::vector<std::function<void()>> tasks;
    uint64_t dropped = 0;
    {
      const base::MutexLock lock(inbox_mutex_);
      wake_.WaitUntil(inbox_mutex_, Clock::now() + kInboxInterval,
                      [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(inbox_mutex_) {
                        return stopping_ || !tasks_.empty();
                      });
      stop = stopping_;
      inputs.swap(inbox_);
      tasks.swap(tasks_);
      dropped = std::exchange(dropped_, 0);
      snapshot_waits_ = false;
    }
    for (v1::Event& event : ApplyInputs(std::move(inputs), dropped)) {
      const base::MutexLock lock(inbox_mutex_);
      if (settled_.size() < kMostInputs) settled_.push_back(std::move(event));
    }
    for (const auto& task : tasks) task();
  }
}

std::vector<v1::Event> Monitor::ApplyInputs(std::vector<Input> inputs, uint64_t dropped) {
  std::vector<v1::Event> settled;
  if (inputs.empty()) return settled;
  const Time now = Clock::now();
  const absl::Time wall = absl::Now();
  const base::MutexLock lock(history_mutex_);
  history_.OnDropped(dropped);
  for (Input& input : inputs) {
    if (auto* event = std::get_if<protocol::Event>(&input.what)) {
      history_.OnEvent(std::move(*event), input.at, wall - absl::FromChrono(now - input.at));
    } else if (auto* snapshot = std::get_if<Snapshot>(&input.what)) {
      std::ranges::move(history_.OnSnapshot(std::move(*snapshot), input.at),
                        std::back_inserter(settled));
    } else {
      history_.OnStoreCall(std::get<StoreCall>(input.what));
    }
  }
  return settled;
}

}  // namespace lightship::monitor
