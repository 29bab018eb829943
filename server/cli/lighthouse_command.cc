#include "server/cli/lighthouse_command.h"

#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/log.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "server/cli/health_flag.h"
#include "server/lighthouse/server.h"

namespace lightship::cli {
namespace {

absl::StatusOr<std::string> StoreUri(const std::string& flag) {
  if (!base::Trimmed(flag).empty()) return flag;
  // The XDG specification says to ignore a path that is not absolute.
  if (const char* state = std::getenv("XDG_STATE_HOME"); state != nullptr && *state == '/') {
    return absl::StrCat("file:", state, "/lightship");
  }
  if (const char* home = std::getenv("HOME"); home != nullptr && *home == '/') {
    return absl::StrCat("file:", home, "/.local/state/lightship");
  }
  return absl::FailedPreconditionError(
      "neither XDG_STATE_HOME nor HOME says where to keep records; give --store file:DIRECTORY");
}

// Each rank takes a descriptor, and the usual soft limit is 1,024.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Threads started later inherit the mask, so that only sigwait sees these.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

absl::Status Serve(const LighthouseFlags& flags) {
  if (!flags.log_level.empty()) {
    ASSIGN_OR_RETURN(const base::LogLevel level, base::ParseLogLevel(flags.log_level));
    base::SetLogLevel(level);
  }
  const sigset_t stop_signals = BlockStopSignals();
  // A log reader that goes away, or a limit on file sizes, must not end the lighthouse.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  RaiseDescriptorLimit();

  server::LighthouseOptions options = {.listen = flags.listen, .advertise = flags.advertise};
  if (!flags.keep_finished.empty()) {
    const auto keep = base::ParseDuration(flags.keep_finished);
    RETURN_IF_ERROR(base::Annotate(keep.status(), "--keep-finished"));
    options.keep_finished = *keep;
  }
  ASSIGN_OR_RETURN(const std::string uri, StoreUri(flags.store));
  ASSIGN_OR_RETURN(options.store, server::OpenStore(uri));
  ASSIGN_OR_RETURN(const auto lighthouse, server::LighthouseServer::Start(std::move(options)));
  ASSIGN_OR_RETURN(const auto health,
                   ServeHealth(flags.health, [&] { return lighthouse->last_turn(); }));
  base::Log(base::LogLevel::kInfo, "the store is ", base::Trimmed(uri));
  std::cout << "listening on " + base::Printable(lighthouse->address()) + "\n" << std::flush;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  base::Log(base::LogLevel::kInfo, "stopping on ", signal == SIGINT ? "SIGINT" : "SIGTERM");
  return absl::OkStatus();
}

}  // namespace

int RunLighthouse(const LighthouseFlags& flags) {
  const absl::Status status = Serve(flags);
  if (status.ok()) return EXIT_SUCCESS;
  // Not through the log, which may be off.
  std::cerr << "lightship lighthouse: " + base::Printable(status.message()) + "\n";
  return EXIT_FAILURE;
}

}  // namespace lightship::cli
