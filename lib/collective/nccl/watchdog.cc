#include "lib/collective/nccl/watchdog.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "lib/base/resources.h"
#include "lib/base/text.h"

namespace lightship::collective {
namespace {

// Waits for `start`, and returns true unless `stop` fires within `timeout` of it.
bool Overruns(const net::Cancellation& start, const net::Cancellation& stop, Duration timeout) {
  std::array<pollfd, 2> either = {{{start.fd(), POLLIN, 0}, {stop.fd(), POLLIN, 0}}};
  while (!start.cancelled() && !stop.cancelled()) poll(either.data(), either.size(), -1);
  // The timeout is counted in short waits, so that time for which the whole process was frozen does
  // not count.
  constexpr Duration kTick = std::chrono::milliseconds(100);
  for (Duration left = timeout; left > Duration::zero() && !stop.cancelled(); left -= kTick) {
    net::WaitFor({}, 0, stop, Clock::now() + std::min(left, kTick)).IgnoreError();
  }
  return !stop.cancelled();
}

}  // namespace

AbortWatchdog::AbortWatchdog(const net::Cancellation& cancellation, Duration timeout,
                             std::string name)
    : thread_(base::StartThread("lightship-watch", [this, &cancellation, timeout,
                                                    name = std::move(name)] {
        if (!Overruns(cancellation, stop_, timeout)) return;
        // This bypasses the log, whose sink may only queue the line.
        const std::string line = absl::StrCat(
            "lightship: ", name, ": NCCL has not aborted within ", base::FormatDuration(timeout),
            " (abort_timeout), so this process exits with code ", kAbortHungExitCode,
            "; restart it. The abort was for: ", cancellation.status().message());
        dprintf(STDERR_FILENO, "%s\n", base::Printable(line).c_str());
        _exit(kAbortHungExitCode);
      })) {}

AbortWatchdog::~AbortWatchdog() {
  stop_.Cancel(absl::CancelledError("the abort is over"));
  if (thread_.ok()) thread_->join();
}

}  // namespace lightship::collective
