#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/net/credentials.h"

namespace lightship::cli {

struct SidecarFlags {
  std::string lighthouse;
  std::vector<std::string> listen = {"127.0.0.1:29511"};
  std::string node;
  // Within the 30 s that Kubernetes and systemd allow by default.
  std::string stop_grace = "25s";
  net::TlsFiles tls;
  std::string lighthouse_ca;
  bool insecure = false;
  std::string health;
  std::string http;  // Empty means no metrics.
  std::string http_token_file;
  std::vector<std::string> http_hosts;
  std::string log_level;
  std::string log_format;
};

// Serves until SIGTERM or SIGINT. Call it before any thread has been started.
absl::Status RunSidecar(const SidecarFlags& flags);

}  // namespace lightship::cli
