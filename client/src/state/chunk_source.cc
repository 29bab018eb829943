#include "client/src/state/chunk_source.h"

#include <utility>

#include "client/src/state/checksum.h"
#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::client {

ChunkSource::ChunkSource(Snapshot snapshot, const std::vector<StateTraits>& traits)
    : snapshot_(std::move(snapshot)), digest_(OutlineDigest(snapshot_, traits)) {
  states_.reserve(snapshot_.size());
  for (const auto& [name, state] : snapshot_) states_.push_back(&state);
}

bool ChunkSource::Has(const Chunk& chunk) const {
  if (chunk.state >= states_.size()) return false;
  const std::vector<State::Entry>& tensors = states_[chunk.state]->tensors;
  if (chunk.tensor >= tensors.size()) return false;
  const uint64_t bytes = tensors[chunk.tensor].tensor.bytes();
  return chunk.offset <= bytes && chunk.bytes <= bytes - chunk.offset;
}

absl::Status ChunkSource::Read(const Chunk& chunk, const TakeBytes& take) const {
  const Tensor& tensor = states_[chunk.state]->tensors[chunk.tensor].tensor;
  return collective::ReadBytes(BytesAt(tensor, chunk.offset, chunk.bytes), take);
}

absl::StatusOr<uint64_t> ChunkSource::Hash(const Chunk& chunk) const {
  Checksum hash;
  RETURN_IF_ERROR(Read(chunk, [&](std::span<const std::byte> part) { hash.Add(part); }));
  return hash.value();
}

Tensor BytesAt(const Tensor& tensor, uint64_t offset, size_t bytes) {
  return {static_cast<std::byte*>(tensor.data()) + offset, bytes, DataType::kUInt8, tensor.device(),
          tensor.stream()};
}

}  // namespace lightship::client
