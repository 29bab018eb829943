#pragma once

#include <string>

#include "absl/status/status.h"
#include "lib/net/credentials.h"

namespace lightship::cli {

struct ReadFlags {
  std::string address = "127.0.0.1:29510";
  std::string job;
  bool json = false;
  bool watch = false;
  int limit = 100;  // Of events.
  std::string timeout = "5s";
  std::string token_file;
  net::TlsFiles tls;
};

// With `watch` they go on through failovers, and return only for an error that will not pass.
// Without, the status of a job that the lighthouse does not have is NotFound.
absl::Status RunStatus(const ReadFlags& flags);
absl::Status RunEvents(const ReadFlags& flags);

}  // namespace lightship::cli
