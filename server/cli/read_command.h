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
  int limit = 100;  // The most events to show.
  std::string timeout = "5s";
  std::string token_file;
  net::TlsFiles tls;
};

// With `watch`, these commands go on through failovers, and return only for a permanent error.
// Without it, asking for the status of a job that the lighthouse does not have is NotFound.
absl::Status RunStatus(const ReadFlags& flags);
absl::Status RunEvents(const ReadFlags& flags);

}  // namespace lightship::cli
