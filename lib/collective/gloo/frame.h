#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/collective/collective.h"

namespace lightship::collective {

// The header of each message on a connection. The receiver compares it with the one it expects.
struct Frame {
  CallPosition position;
  Signature call;
  uint64_t bytes = 0;  // Of the payload that follows.

  friend bool operator==(const Frame&, const Frame&) = default;
};

inline constexpr size_t kFrameSize = 40;
using EncodedFrame = std::array<std::byte, kFrameSize>;

EncodedFrame Encode(const Frame& frame);

// Takes any bytes. DataLoss unless they are just what Encode gives for some frame.
absl::StatusOr<Frame> DecodeFrame(std::span<const std::byte> bytes);

// FailedPrecondition, naming both ranks and both calls, if the frames are of different calls.
// DataLoss if only their lengths differ, which no choice of a user's can bring about.
absl::Status CompareFrames(const Frame& ours, absl::string_view self, const Frame& theirs,
                           absl::string_view peer);

}  // namespace lightship::collective
