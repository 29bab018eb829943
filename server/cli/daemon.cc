#include "server/cli/daemon.h"

#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <iostream>
#include <utility>

#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/base/variables.h"
#include "lib/protocol/common/limits.h"
#include "server/lighthouse/event_log.h"

namespace lightship::cli {
namespace {

// Each rank takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

absl::Status PrepareDaemon(const std::string& log_level, const std::string& log_format) {
  const std::string format = base::Keyword(log_format);
  if (!format.empty() && format != "text" && format != "json") {
    return absl::InvalidArgumentError(base::Quoted(log_format) +
                                      " is not a log format; use text or json");
  }
  if (!log_level.empty()) {
    ASSIGN_OR_RETURN(const base::LogLevel level, base::ParseLogLevel(log_level));
    base::SetLogLevel(level);
  }
  // Threads started later inherit the mask, so that only sigwait receives these signals.
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // A log reader that goes away, or a limit on file sizes, must not end the server.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  format == "json" ? server::LogAsJson() : base::LogInBackground();
  base::WarnOfUnknownVariables();
  RaiseDescriptorLimit();
  return absl::OkStatus();
}

void ServeUntilSignalled(const std::string& address) {
  std::cout << "listening on " + base::Printable(address) + "\n" << std::flush;
  const sigset_t signals = StopSignals();
  int signal = 0;
  sigwait(&signals, &signal);
  base::Log(base::LogLevel::kInfo, "stopping on ", signal == SIGINT ? "SIGINT" : "SIGTERM");
}

void StayForDrains(Duration grace, const std::function<bool()>& draining,
                   const std::function<bool()>& handing_over) {
  constexpr timespec kPoll = {.tv_nsec = 20'000'000};
  const sigset_t signals = StopSignals();
  const Time start = Clock::now();
  bool explained = false;
  // One more wait follows the last drain, in which the last messages go out.
  for (bool stay = true; stay;) {
    const bool drains = draining();
    stay = drains || handing_over();
    const Duration waited = Clock::now() - start;
    if (stay && waited >= grace) {
      return base::Log(base::LogLevel::kInfo, "stopping now, as --stop-grace is over");
    }
    if (drains && waited > 2 * protocol::kTimeToAskForDrain && !std::exchange(explained, true)) {
      base::Log(base::LogLevel::kInfo, "staying for up to ", base::FormatDuration(grace),
                " while ranks drain; a second signal stops at once");
    }
    if (sigtimedwait(&signals, nullptr, &kPoll) > 0) {
      return base::Log(base::LogLevel::kInfo, "stopping now, on a second signal");
    }
  }
}

}  // namespace lightship::cli
