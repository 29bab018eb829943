#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

// How one direction of a byte stream is spread over several connections, its *flows*. The stream is
// cut into slices. Each travels on one flow, and is followed there by a marker that describes the
// next:
//
//   marker  flow:1 log2_bytes:1
//
// The first slice is a long one on flow 0. A marker travels only once there is a byte to follow it.
// So the sender alone decides how many flows to use, and can change that at any slice.
namespace lightship::net {

inline constexpr int kMaxFlows = 16;

// With one flow, slices are as long as this allows, and then cost next to nothing.
inline constexpr int kLongestSliceLog2 = 20;

// One end's place in such a stream. It moves no bytes itself.
class SliceCursor {
 public:
  // Without `sliced`, the whole stream is on flow 0 and has no markers.
  explicit SliceCursor(bool sliced);

  // The flow of the next byte.
  int flow() const { return flow_; }
  // How many flows the stream has named so far. They are first named in order.
  int flows_named() const { return flows_named_; }

  // For the sender: whether `bytes` more reach past this slice, with the next still to be chosen.
  bool MustChoose(size_t bytes) const { return bytes > left_ && !chosen_; }
  // For the sender: makes the next slice the one that takes turns among that many flows.
  void Choose(int flows);

  // What to send or receive on flow() for the pieces' bytes from `offset` on: as many as the slice
  // has left, and the marker if more follow. Valid until the next call.
  std::span<iovec> Next(std::span<const iovec> pieces, size_t offset);

  // Takes the number of those bytes that have moved, and returns how many were the stream's own.
  // DataLoss if they complete a marker that no sender makes.
  absl::StatusOr<size_t> Advance(size_t moved);

 private:
  int flow_ = 0;
  int flows_named_ = 1;
  size_t left_;  // In the slice.
  std::array<uint8_t, 2> marker_{};
  size_t marker_moved_ = 0;
  bool chosen_ = false;
  std::vector<iovec> next_;
};

// The bytes in all the pieces.
size_t TotalBytes(std::span<const iovec> pieces);

}  // namespace lightship::net
