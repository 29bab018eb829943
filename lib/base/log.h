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

// The level starts as LIGHTSHIP_LOG_LEVEL says, or else as info.
void SetLogLevel(LogLevel level);

// Sends lines to `sink` and not to standard error. An empty function undoes that.
void SetLogSink(std::function<void(LogLevel, absl::string_view)> sink);

// For a server, which must not wait for whoever reads its standard error. From here on, a thread
// writes the lines. Past a bound they are dropped and counted, and at exit they get a second. The
// thread takes the caller's signal mask, and a forked child must not log.
void LogInBackground();

// Writes one line. Control characters are escaped, because lines quote users' text.
void LogLine(LogLevel level, absl::string_view line);

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  LogLine(level, absl::StrCat(parts...));
}

}  // namespace lightship::base
