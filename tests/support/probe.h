#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace lightship::test {

// One gRPC health check on a new connection, as a kubelet makes it. True if it says SERVING.
absl::StatusOr<bool> Probe(const std::string& address, const std::string& service = "");

}  // namespace lightship::test
