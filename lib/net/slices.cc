#include "lib/net/slices.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "lib/base/invariant.h"

namespace lightship::net {

namespace {

// Several flows take a slice each within this many bytes. So one message keeps them all busy, and
// for about equally long, which the measuring of a link relies on.
constexpr int kTurnLog2 = 18;

constexpr int SliceLog2(unsigned flows) {
  return flows == 1 ? kLongestSliceLog2
                    : kTurnLog2 - static_cast<int>(std::bit_width(std::max(flows, 4U) - 1));
}

}  // namespace

SliceCursor::SliceCursor(bool sliced)
    : left_(sliced ? size_t{1} << kLongestSliceLog2 : std::numeric_limits<size_t>::max()) {}

void SliceCursor::Choose(int flows) {
  INVARIANT(flows >= 1 && flows <= kMaxFlows && !chosen_);
  marker_ = {static_cast<uint8_t>(flow_ + 1 < flows ? flow_ + 1 : 0),
             static_cast<uint8_t>(SliceLog2(flows))};
  chosen_ = true;
}

std::span<iovec> SliceCursor::Next(std::span<const iovec> pieces, size_t offset) {
  next_.clear();
  size_t room = left_;
  for (const iovec& piece : pieces) {
    const size_t skipped = std::min(offset, piece.iov_len);
    offset -= skipped;
    const size_t taken = std::min(piece.iov_len - skipped, room);
    room -= taken;
    if (taken > 0) next_.push_back({static_cast<std::byte*>(piece.iov_base) + skipped, taken});
    if (skipped + taken < piece.iov_len) {
      next_.push_back({marker_.data() + marker_moved_, marker_.size() - marker_moved_});
      break;
    }
  }
  return next_;
}

absl::StatusOr<size_t> SliceCursor::Advance(size_t moved) {
  const size_t own = std::min(moved, left_);
  left_ -= own;
  marker_moved_ += moved - own;
  INVARIANT(marker_moved_ <= marker_.size());
  if (marker_moved_ < marker_.size()) return own;
  const auto [flow, log2_bytes] = marker_;
  if (flow >= kMaxFlows || flow > flows_named_ || log2_bytes < SliceLog2(kMaxFlows) ||
      log2_bytes > kLongestSliceLog2) {
    return absl::DataLossError("received a malformed marker between slices; check the network");
  }
  flow_ = flow;
  flows_named_ = std::max(flows_named_, flow + 1);
  left_ = size_t{1} << log2_bytes;
  marker_moved_ = 0;
  chosen_ = false;
  return own;
}

size_t TotalBytes(std::span<const iovec> pieces) {
  size_t total = 0;
  for (const iovec& piece : pieces) total += piece.iov_len;
  return total;
}

}  // namespace lightship::net
