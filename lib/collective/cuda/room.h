#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "lib/collective/cuda/stream.h"

// Sharing a GPU's memory with a framework such as PyTorch, which keeps all that it has ever used
// in a cache of its own. All of this is thread-safe.
namespace lightship::collective::cuda {

// Has the framework give back the memory that it is not using. Returns false if that cannot be done
// on the calling thread. It may wait for the whole device.
using EmptyCache = bool (*)();
void SetEmptyCache(EmptyCache empty_cache);

// Stream::Allocate, which tries again after emptying the cache. No lock may be held that an abort
// needs.
absl::StatusOr<std::shared_ptr<void>> AllocateMakingRoom(Stream& stream, size_t bytes);

// The bytes that can be allocated. If they are fewer than `wanted`, the cache is emptied first.
absl::StatusOr<size_t> FreeBytes(const Gpu& gpu, size_t wanted);

// For a thread that ran out of memory and cannot empty the cache, such as one of NCCL's. The
// training thread calls the second before each attempt.
void AskForRoom();
void MakeRoomIfAsked();

}  // namespace lightship::collective::cuda
