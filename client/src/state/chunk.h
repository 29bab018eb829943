#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/src/state/registry.h"

// The format of a heal in chunks, as pure functions. Numbers are little-endian. On each of its
// connections the joiner sends one request at a time, and the donor answers with frames:
//
//   request  ask:1 urgent:1 early:1 rank:4 round:8 digest:8 chunks:4, and for each chunk
//              state:4 tensor:4 offset:8 bytes:4
//   frame    answer:1 payload_bytes:4 checksum:8 payload
//
// A frame's checksum is seeded with that of the request, so it shows damage to either.
namespace lightship::client {

// The joiner chooses the chunks. The donor hashes or sends any range of up to this size.
inline constexpr size_t kMaxChunkBytes = 256 << 10;
inline constexpr size_t kMaxChunksPerRequest = 1024;
// A chunk that is fetched into a staged copy starts at a multiple of this.
inline constexpr size_t kBlockBytes = 4 << 10;

// A range of one tensor's bytes. States count in order of name, and tensors in the order saved.
struct Chunk {
  uint32_t state = 0;
  uint32_t tensor = 0;
  uint64_t offset = 0;
  uint32_t bytes = 0;

  friend bool operator==(const Chunk&, const Chunk&) = default;
};
using Chunks = std::vector<Chunk>;

uint64_t SizeOf(std::span<const Chunk> chunks);

// Joins each chunk to the one before it where they are neighbours in a tensor. The result's may be
// larger than kMaxChunkBytes.
Chunks Joined(std::span<const Chunk> chunks);

// How many of `chunks`, counted from the first, travel in one frame.
size_t ChunksInFrame(std::span<const Chunk> chunks);

struct Request {
  enum class Ask : uint8_t {
    // A frame with the manifest, one with a byte for each tensor that says whether NCCL can send
    // it, and then one with each state's metadata.
    kOutline,
    kHashes,  // One frame, with the hash of each chunk in 8 bytes.
    kBytes,   // The chunks' bytes, in frames as ChunksInFrame divides them.
    // One frame with the donor's rank in 4 bytes and the chunks' hashes. The Joined chunks follow
    // by NCCL.
    kBytesByNccl,
    kNothing,  // The joiner has all that it needs. There is no answer.
  };

  Ask ask = Ask::kOutline;
  // The others wait for this joiner, so the donor answers even while it sends gradients.
  bool urgent = true;
  // Otherwise: the joiner has not begun the round's collectives. It wants an answer only if the
  // donor has not either, and is told kRoundOver if that has.
  bool early = false;
  uint32_t rank = 0;  // For kBytesByNccl, the joiner's in the lane.
  uint64_t round = 0;
  // With kOutline: that of the outline which the joiner has already. Otherwise: that of the outline
  // to which the chunks refer. 0 stands for none, and for any.
  uint64_t digest = 0;
  Chunks chunks = {};

  friend bool operator==(const Request&, const Request&) = default;
};

inline constexpr size_t kRequestHeaderBytes = 27;
std::string EncodeRequest(const Request& request);
// From a request's first kRequestHeaderBytes, how many more it has.
absl::StatusOr<size_t> RestOfRequest(absl::string_view header);
// Takes any bytes, and accepts only what EncodeRequest writes for chunks within the limits.
absl::StatusOr<Request> DecodeRequest(absl::string_view bytes);

struct Frame {
  // Any but the first has no payload, and ends the reply.
  enum class Answer : uint8_t {
    kData,
    kRoundOver,     // The donor's state may have changed since that round.
    kSameOutline,   // For kOutline.
    kOtherOutline,  // The donor lists its state differently, so the chunks mean nothing to it.
    kNotByNccl,     // Not all of the chunks are on the donor's GPU.
  };

  Answer answer = Answer::kData;
  uint32_t payload_bytes = 0;
  uint64_t checksum = 0;
};

inline constexpr size_t kFrameHeaderBytes = 13;
// `seed` is the checksum of the request's bytes.
Frame FrameFor(Frame::Answer answer, std::span<const std::byte> payload, uint64_t seed);
std::string EncodeFrame(const Frame& frame);
absl::StatusOr<Frame> DecodeFrame(absl::string_view header);

// An outline is a snapshot whose tensors have no memory. Two ranks with the same digest, which is
// never 0, list the same replicated tensors in the same order, with the same metadata.
uint64_t OutlineDigest(const Snapshot& outline, const std::vector<StateTraits>& traits);

}  // namespace lightship::client
