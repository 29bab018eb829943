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

// Has a background thread write all later lines, so that a server never waits for whoever reads its
// standard error. When the queue is full, lines are dropped and counted. At exit, the process waits
// up to a second for the queue to empty. The thread takes the caller's signal mask, and a forked
// child must not log.
void LogInBackground();

// Writes one line. Control characters are escaped, because lines quote users' text.
void LogLine(LogLevel level, absl::string_view line);

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace lightship::base
