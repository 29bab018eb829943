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

// Allocates a state with this layout, which must be within the manifest's limits. Its tensors are
// zero and aligned to kStagingAlignment, and large ones take memory only as they are written.
// ResourceExhausted if the system refuses. Whether there is room to fill them is for room.h to say.
absl::StatusOr<State> Stage(const StateLayout& layout);

// Allocates every state of a manifest. Small states share blocks of memory, so a caller that keeps
// one state also keeps up to 32 MiB of the others.
absl::StatusOr<Snapshot> Stage(const Manifest& manifest);

}  // namespace lightship::client
