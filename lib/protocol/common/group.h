#pragma once

#include <cstdint>

namespace lightship::protocol {

// The process groups of an epoch. Gradients have a lane group of their own, so that the moment at
// which a bucket is launched cannot upset the order of the trainer's own collectives.
enum class Group : uint8_t { kLane, kReplica, kGradients };
inline constexpr int kGroupCount = 3;

}  // namespace lightship::protocol
