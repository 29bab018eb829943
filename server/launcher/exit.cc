#include "server/launcher/exit.h"

#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace lightship::launcher {

bool Exit::from_outside() const { return signal == SIGKILL || signal == SIGTERM || drained(); }

std::string Exit::ToString() const {
  if (signal != 0) return absl::StrCat("was ended by ", SignalName(signal));
  if (drained()) return "left after a drain";
  return absl::StrCat("exited with status ", code);
}

std::string SignalName(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? absl::StrCat("SIG", name) : absl::StrCat("signal ", signal);
}

}  // namespace lightship::launcher
