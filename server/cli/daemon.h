#pragma once

#include <string>

#include "absl/status/status.h"

// What the commands that run a server have in common.
namespace lightship::cli {

// Sets up logging, signals and limits. Call it before any thread has been started. An empty
// `log_level` leaves that to LIGHTSHIP_LOG_LEVEL.
absl::Status PrepareDaemon(const std::string& log_level, const std::string& log_format);

// Prints "listening on ADDRESS" to standard output, and blocks until SIGTERM or SIGINT.
void ServeUntilSignalled(const std::string& address);

}  // namespace lightship::cli
