#include "server/launcher/exit.h"

#include <csignal>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lightship::launcher {

bool Exit::from_outside() const { return signal == SIGKILL || signal == SIGTERM || drained(); }

std::string Exit::ToString() const {
  if (signal != 0) return absl::StrCat("was ended by ", SignalName(signal));
  if (drained()) return "left after a drain";
  return absl::StrCat("exited with status ", code);
}

std::string SignalName(int signal) {
  // Those that end a process. glibc can name them only from 2.32, and the wheels run on 2.28.
  static constexpr std::pair<int, const char*> kNames[] = {
      {SIGABRT, "SIGABRT"}, {SIGALRM, "SIGALRM"}, {SIGBUS, "SIGBUS"},       {SIGFPE, "SIGFPE"},
      {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},       {SIGKILL, "SIGKILL"},
      {SIGPIPE, "SIGPIPE"}, {SIGPROF, "SIGPROF"}, {SIGPWR, "SIGPWR"},       {SIGQUIT, "SIGQUIT"},
      {SIGSEGV, "SIGSEGV"}, {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"},     {SIGTRAP, "SIGTRAP"},
      {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGVTALRM, "SIGVTALRM"}, {SIGXCPU, "SIGXCPU"},
      {SIGXFSZ, "SIGXFSZ"}};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return name;
  }
  return absl::StrCat("signal ", signal);
}

}  // namespace lightship::launcher
