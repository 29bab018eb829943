#pragma once

#include <optional>

#include "client/src/state/heal_route.h"
#include "client/src/state/registry.h"

namespace lightship::client {

// If the rank has state on one GPU and may use NCCL, begins the set-up of the route's communicator,
// in which all members must take part, and returns that GPU.
std::optional<Device> StartNcclFor(const Snapshot& own, const HealRoute& route);

bool HasGpuTensor(const Snapshot& snapshot);

}  // namespace lightship::client
