#pragma once

#include <string>

#include "absl/status/status.h"

namespace lightship::launcher {

// What a trainer exits with after a drain: EX_TEMPFAIL.
inline constexpr int kDrainedCode = 75;
// What an agent exits with if a trainer has failed after the last step, as in its last save.
// Nothing that is started later can make up for that.
inline constexpr int kFailedAtEndCode = 3;
// A run that a signal has stopped exits with this plus the signal, as a shell would report.
inline constexpr int kSignalledCode = 128;

// How `lightship run` ends.
struct RunResult {
  absl::Status status;
  int exit_code = 0;
};

// How a process ended.
struct Exit {
  int code = 0;
  int signal = 0;  // Not 0 if a signal ended it.

  bool succeeded() const { return signal == 0 && code == 0; }
  bool drained() const { return signal == 0 && code == kDrainedCode; }
  // True if somebody ended the process, as opposed to a fault in the program.
  bool from_outside() const;

  // "exited with status 3" or "was ended by SIGSEGV".
  std::string ToString() const;
};

// "SIGTERM", or "signal 40" for one with no name.
std::string SignalName(int signal);

}  // namespace lightship::launcher
