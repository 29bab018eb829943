#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

// A thin front for spdlog, whose headers are slow to compile. All of it is thread-safe.
namespace lightship::base {

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

// Takes debug, info, warning, error or off, in any case.
absl::StatusOr<LogLevel> ParseLogLevel(absl::string_view text);

// Until this is called, the level is that of LIGHTSHIP_LOG_LEVEL, or else info.
void SetLogLevel(LogLevel level);

// Sends lines to `sink` and not to standard error. An empty function undoes that.
void SetLogSink(std::function<void(LogLevel, absl::string_view)> sink);

// A thread of the log's own writes to standard error, so that a reader who has stopped holds up
// nobody, whatever locks they have. When a mebibyte is queued, lines are dropped and counted.
//
// If that thread is idle, this waits up to 10 ms for the line to be written. Lines thus stay in
// order with the program's own, and survive a crash. At exit, the process calls FlushLog.
//
// Control characters are escaped, because lines quote users' text.
void LogLine(LogLevel level, absl::string_view line);

// For a server: from now on only an error is waited for, and FlushLog waits for just a second.
void LogInBackground();

// Waits up to five seconds for the queued lines to be written.
void FlushLog();

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace lightship::base
