#include "lib/collective/gloo/frame.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace lightship::collective {
namespace {

// "LSC" and a version. Raise the version when an algorithm's pattern of messages changes.
constexpr uint32_t kMagic = 0x0143'534C;
constexpr uint8_t kWeighted = 1;
constexpr uint8_t kBetweenSteps = 2;
constexpr uint8_t kByNccl = 4;
// The next two bits are the width of the codes of a quantized allreduce, in fours.
constexpr int kBitsShift = 3;
constexpr int kMostBits = 8;

struct WireFrame {
  uint32_t magic;
  Kind kind;
  ReduceOp op;
  DataType type;
  uint8_t flags;
  int32_t root;
  uint32_t number;
  uint64_t step;
  uint64_t count;
  uint64_t bytes;
};

static_assert(sizeof(WireFrame) == kFrameSize);
static_assert(std::endian::native == std::endian::little, "frames and tensors travel as they are");

}  // namespace

EncodedFrame Encode(const Frame& frame) {
  return std::bit_cast<EncodedFrame>(WireFrame{
      .magic = kMagic,
      .kind = frame.call.kind,
      .op = frame.call.op,
      .type = frame.call.type,
      .flags = static_cast<uint8_t>((frame.call.weighted ? kWeighted : 0) |
                                    (frame.position.between_steps ? kBetweenSteps : 0) |
                                    (frame.call.by_nccl ? kByNccl : 0) |
                                    (frame.call.bits / 4) << kBitsShift),
      .root = frame.call.root,
      .number = frame.position.number,
      .step = frame.position.step,
      .count = frame.call.count,
      .bytes = frame.bytes,
  });
}

absl::StatusOr<Frame> DecodeFrame(std::span<const std::byte> bytes) {
  WireFrame wire{};
  if (bytes.size() == sizeof(wire)) std::memcpy(&wire, bytes.data(), sizeof(wire));
  const int bits = 4 * (wire.flags >> kBitsShift);
  if (wire.magic != kMagic || wire.kind > Kind::kBarrier || wire.op > ReduceOp::kMin ||
      SizeOf(wire.type) == 0 || bits > kMostBits || wire.root < 0) {
    return absl::DataLossError(
        "received a malformed frame; check that all ranks run the same version of Lightship");
  }
  return Frame{
      .position = {.step = wire.step,
                   .between_steps = (wire.flags & kBetweenSteps) != 0,
                   .number = wire.number},
      .call = {.kind = wire.kind,
               .op = wire.op,
               .type = wire.type,
               .weighted = (wire.flags & kWeighted) != 0,
               .root = wire.root,
               .count = wire.count,
               .by_nccl = (wire.flags & kByNccl) != 0,
               .bits = bits},
      .bytes = wire.bytes,
  };
}

absl::Status CompareFrames(const Frame& ours, absl::string_view self, const Frame& theirs,
                           absl::string_view peer) {
  if (ours == theirs) return absl::OkStatus();
  if (ours.position == theirs.position && ours.call == theirs.call) {
    return absl::DataLossError(
        absl::StrCat("received a frame of ", theirs.bytes, " bytes in place of ", ours.bytes));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      Describe(ours.position), ": ", self, " called ", Describe(ours.call), ", but ", peer,
      ours.position == theirs.position ? ""
                                       : absl::StrCat(" is at ", Describe(theirs.position), " and"),
      " called ", Describe(theirs.call)));
}

}  // namespace lightship::collective
