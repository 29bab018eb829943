#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/net/credentials.h"

namespace lightship::cli {

struct LighthouseFlags {
  std::vector<std::string> listen = {"127.0.0.1:29510"};
  std::string store;  // Empty means a directory among the user's state files.
  std::string advertise;
  net::TlsFiles tls;
  std::string token_key_file;
  std::string operator_token_file;
  bool insecure = false;
  std::string lease;  // Empty means the store's default.
  std::string stop_grace = "25s";
  std::string keep_finished;  // Empty means the server's default.
  std::string health;         // Empty means no health checks.
  std::string log_level;      // Empty leaves it to LIGHTSHIP_LOG_LEVEL.
  std::string log_format;
  std::optional<std::string> http;  // Unset means the usual port, or a free one if that is taken.
  std::vector<std::string> http_hosts;
};

// Serves until SIGTERM or SIGINT. Call it before any thread has been started.
absl::Status RunLighthouse(const LighthouseFlags& flags);

}  // namespace lightship::cli
