#pragma once

#include <memory>

#include "server/cli/sidecar_command.h"
#include "server/dashboard/http_server.h"
#include "server/sidecar/server.h"

namespace lightship::cli {

// Starts the server that a sidecar's --http asks for, and logs its address. Null if the flag is
// blank.
absl::StatusOr<std::unique_ptr<server::HttpServer>> ServeSidecarMetrics(
    const SidecarFlags& flags, const server::SidecarServer& sidecar);

}  // namespace lightship::cli
