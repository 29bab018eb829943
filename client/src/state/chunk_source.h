#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/src/state/chunk.h"
#include "client/src/state/registry.h"

namespace lightship::client {

using TakeBytes = std::function<void(std::span<const std::byte>)>;

// State that can be read in chunks, by several threads at once.
class ChunkSource {
 public:
  ChunkSource(Snapshot snapshot, const std::vector<StateTraits>& traits);
  ChunkSource(const ChunkSource&) = delete;
  ChunkSource& operator=(const ChunkSource&) = delete;
  virtual ~ChunkSource() = default;

  const Snapshot& outline() const { return snapshot_; }
  uint64_t digest() const { return digest_; }
  // Whether the chunk lies within a tensor. The rest take only chunks that do.
  bool Has(const Chunk& chunk) const;

  // Where the chunk's bytes are, in one or more parts. This one gives the snapshot's memory.
  virtual std::vector<Tensor> Parts(const Chunk& chunk) const;
  // Hands the chunk's bytes to `take` in host memory, in one or more parts.
  absl::Status Read(const Chunk& chunk, const TakeBytes& take) const;
  absl::StatusOr<std::vector<uint64_t>> Hashes(std::span<const Chunk> chunks) const;

  // Blocks until the chunk has the job's bytes. False if it never will.
  virtual bool Await(const Chunk& /*chunk*/) const { return true; }
  // Ends all calls of Await, now and later.
  virtual void Interrupt() {}

 private:
  const Snapshot snapshot_;
  const uint64_t digest_;
  std::vector<const State*> states_;
};

// The hash of each item's bytes, which are those of its parts in order. What is in one part on a
// GPU is hashed there.
absl::StatusOr<std::vector<uint64_t>> HashesOf(const std::vector<std::vector<Tensor>>& items);

// A range of a tensor's bytes, on the tensor's device.
Tensor BytesAt(const Tensor& tensor, uint64_t offset, size_t bytes);

}  // namespace lightship::client
