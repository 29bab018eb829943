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

// Options once the environment and the defaults have been applied, and all is checked.
struct Config {
  std::vector<net::Address> lighthouses;
  // Complete, but for the data address.
  v1::Hello identity;
  // With an empty host if that is to be found from the route to the lighthouse.
  net::Address data;
  net::TlsFiles tls;
  Duration lighthouse_timeout{};
  Backend backend = Backend::kAuto;
  Duration abort_timeout{};
  bool drain_on_sigterm = true;
};

// The one place that reads the environment. InvalidArgument names the option or variable.
absl::StatusOr<Config> Resolve(const Options& options);

}  // namespace lightship::client
