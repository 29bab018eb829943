#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "lib/base/clock.h"

// What the commands that run a server have in common.
namespace lightship::cli {

// Sets up logging, signals and limits. Call it before any thread has been started. An empty
// `log_level` leaves that to LIGHTSHIP_LOG_LEVEL.
absl::Status PrepareDaemon(const std::string& log_level, const std::string& log_format);

// Prints "listening on ADDRESS" to standard output, and blocks until SIGTERM or SIGINT.
void ServeUntilSignalled(const std::string& address);

// Blocks while ranks are `draining` or the server is `handing_over`, for up to `grace`, or until a
// second signal comes.
void StayForDrains(
    Duration grace, const std::function<bool()>& draining,
    const std::function<bool()>& handing_over = [] { return false; });

}  // namespace lightship::cli
