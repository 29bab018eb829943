#include "lib/collective/nccl/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/resources.h"
#include "lib/base/text.h"

namespace lightship::collective {
namespace {

// How long a trainer that still runs may take to hand its state on and to save it.
constexpr Duration kLongestLeaving = std::chrono::minutes(10);

// Returns true unless `over` fires within `timeout`. That is counted in short waits, so that time
// for which the whole process was frozen does not count.
bool Overruns(const net::Cancellation& over, Duration timeout) {
  constexpr Duration kTick = std::chrono::milliseconds(100);
  for (Duration left = timeout; left > Duration::zero() && !over.cancelled(); left -= kTick) {
    net::WaitFor({}, 0, over, Clock::now() + std::min(left, kTick)).IgnoreError();
  }
  return !over.cancelled();
}

}  // namespace

void AbortWatchdog::Watch(absl::FunctionRef<void()> abort, const absl::Status& why) {
  net::Cancellation over;
  // With no thread to be had, an unguarded abort is still better than none.
  absl::StatusOr<std::thread> guard =
      base::StartThread("lightship-watch", [&] { Guard(over, why); });
  abort();
  over.Cancel(absl::CancelledError("the abort is over"));
  if (guard.ok()) guard->join();
}

void AbortWatchdog::Guard(const net::Cancellation& over, const absl::Status& why) {
  if (!Overruns(over, timeout_)) return;
  trainer_seen_ = false;
  hung_ = true;
  if (closed_) Exit();
  leave_(absl::StrCat("NCCL's abort hangs, so this replica leaves the job. The abort was for: ",
                      why.message()));
  if (!Overruns(over, timeout_)) return;
  if (!trainer_seen_ || Overruns(over, kLongestLeaving)) Exit();
}

void AbortWatchdog::Close() {
  closed_ = true;
  if (hung_) Exit();
}

void AbortWatchdog::Exit() const {
  // This bypasses the log, whose sink may only queue the line.
  const std::string line = absl::StrCat(
      "lightship: ", name_, ": NCCL has not aborted within ", base::FormatDuration(timeout_),
      " (abort_timeout), so this process exits with code ", kAbortHungExitCode, "; restart it");
  dprintf(STDERR_FILENO, "%s\n", base::Printable(line).c_str());
  _exit(kAbortHungExitCode);
}

}  // namespace lightship::collective
