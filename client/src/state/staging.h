#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "client/src/state/manifest.h"
#include "client/src/state/registry.h"

namespace lightship::client {

inline constexpr size_t kStagingAlignment = 64;

inline std::span<std::byte> MemoryOf(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data()), tensor.bytes()};
}

// Room for a state of a layout that is within the manifest's limits, with every tensor aligned to
// kStagingAlignment and not yet written. ResourceExhausted if there is no such memory.
absl::StatusOr<State> Stage(const StateLayout& layout);

// The same for each state. Keeping one keeps at most 32 MiB of the others alive.
absl::StatusOr<Snapshot> Stage(const Manifest& manifest);

}  // namespace lightship::client
