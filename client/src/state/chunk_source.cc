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

std::vector<Tensor> ChunkSource::Parts(const Chunk& chunk) const {
  return {BytesAt(states_[chunk.state]->tensors[chunk.tensor].tensor, chunk.offset, chunk.bytes)};
}

absl::Status ChunkSource::Read(const Chunk& chunk, const TakeBytes& take) const {
  for (const Tensor& part : Parts(chunk)) RETURN_IF_ERROR(collective::ReadBytes(part, take));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> ChunkSource::Hashes(std::span<const Chunk> chunks) const {
  std::vector<std::vector<Tensor>> items;
  items.reserve(chunks.size());
  for (const Chunk& chunk : chunks) items.push_back(Parts(chunk));
  return HashesOf(items);
}

absl::StatusOr<std::vector<uint64_t>> HashesOf(const std::vector<std::vector<Tensor>>& items) {
  std::vector<uint64_t> hashes(items.size());
  GpuHashes on_gpus;
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].size() == 1 && collective::OnGpu(items[i][0])) {
      on_gpus.Add({items[i][0]}, i);
    } else {
      ASSIGN_OR_RETURN(hashes[i], HashOnHost(items[i]));
    }
  }
  RETURN_IF_ERROR(on_gpus.Finish([&](size_t i, uint64_t hash) { hashes[i] = hash; }));
  return hashes;
}

Tensor BytesAt(const Tensor& tensor, uint64_t offset, size_t bytes) {
  return {static_cast<std::byte*>(tensor.data()) + offset, bytes, DataType::kUInt8, tensor.device(),
          tensor.stream()};
}

}  // namespace lightship::client
