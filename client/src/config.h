#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/address.h"
#include "lib/net/credentials.h"
#include "lightship/options.h"
#include "lightship/v1/session.pb.h"

namespace lightship::client {

// The checked options, after the environment and the defaults have been applied.
struct Config {
  std::vector<net::Address> lighthouses;
  // The rank's Hello. Resolve fills in all but the data port's address.
  v1::Hello identity;
  // Where the data port listens. An empty host means the one that reaches the lighthouse.
  net::Address data;
  // How many ranks on this machine may have been given that same port, as by torchrun.
  int local_ranks = 1;
  net::TlsFiles tls;
  Duration lighthouse_timeout{};
  Backend backend = Backend::kAuto;
  Duration abort_timeout{};
  bool drain_on_sigterm = true;
  std::string agent;  // See protocol::AgentReport.
};

// Builds the Config. Nothing else in the client reads the environment. InvalidArgument names the
// option or variable that is wrong.
absl::StatusOr<Config> Resolve(const Options& options);

}  // namespace lightship::client
