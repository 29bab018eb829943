#pragma once

#include <string>

#include "absl/status/status.h"
#include "lib/net/credentials.h"

namespace lightship::cli {

struct RemoveFlags {
  std::string address = "127.0.0.1:29510";
  std::string job;
  std::string replica;
  std::string node;
  bool wait = false;
  std::string timeout;
  std::string token_file;
  net::TlsFiles tls;
};

// Each prints the replicas that it has acted on. A named replica that is not there is NotFound, but
// a node with no replicas is a success.
absl::Status RunDrain(const RemoveFlags& flags);
absl::Status RunEvict(const RemoveFlags& flags);

// Cordons or uncordons `flags.node`, and returns once the store has that.
absl::Status RunCordon(const RemoveFlags& flags, bool cordoned);

}  // namespace lightship::cli
