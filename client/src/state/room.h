#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

#include "absl/status/status.h"

// Whether a joiner has memory for what a heal brings. The kernel grants more than there is, and
// kills a process when the pages are filled, so a failed allocation is not the sign to wait for.
namespace lightship::client {

struct Room {
  uint64_t bytes = std::numeric_limits<uint64_t>::max();
  std::string limit = {};  // What sets that, for a message.
};

// The least of what the machine has free, and what this process's cgroup and each above it have
// left. Cached files count as free. What cannot be read sets no limit. `root` has proc and sys.
Room FindRoom(const std::filesystem::path& root = "/");

// ResourceExhausted, which names the limit and the remedies, if there is no room for `bytes` more.
absl::Status CheckRoom(uint64_t bytes, const Room& room);

}  // namespace lightship::client
