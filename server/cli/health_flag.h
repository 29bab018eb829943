#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/health/health_server.h"

namespace lightship::cli {

// Starts the server that --health asks for, and logs its address. Null if the flag is blank.
absl::StatusOr<std::unique_ptr<server::HealthServer>> ServeHealth(const std::string& flag,
                                                                  std::function<Time()> last_turn);

}  // namespace lightship::cli
