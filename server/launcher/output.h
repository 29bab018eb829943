#pragma once

#include <poll.h>

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/launcher/console.h"
#include "server/launcher/display.h"
#include "server/launcher/log_file.h"
#include "server/launcher/signals.h"

namespace lightship::launcher {

// All that the launcher prints: it takes the display's text to standard output and the log.
class Output {
 public:
  Output(DisplayStyle style, LogFile log);

  Display& display() { return display_; }
  // While nobody reads the output, the ranks wait, and the launcher's own lines are dropped.
  bool full() const { return console_.full(); }
  void Note(const std::string& text, Time at = Clock::now());

  // Writes what fits without blocking. Fails if standard output has.
  absl::Status Write();
  // Waits for a slow reader until a signal asks to stop, or for only a second if one has.
  void Flush(Signals& signals, bool stopped);

  // What to poll for, to learn when Write can make progress.
  pollfd Interest() const { return console_.Interest(); }

 private:
  Display display_;
  Console console_;
  LogFile log_;
};

}  // namespace lightship::launcher
