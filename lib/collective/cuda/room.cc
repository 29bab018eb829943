#include "lib/collective/cuda/room.h"

#include <atomic>

#include "lib/base/status_macros.h"

namespace lightship::collective::cuda {
namespace {

std::atomic<EmptyCache> the_empty_cache = nullptr;
std::atomic<bool> asked = false;

bool MakeRoom() {
  const EmptyCache empty_cache = the_empty_cache;
  if (empty_cache == nullptr) return false;
  if (empty_cache()) return true;
  AskForRoom();
  return false;
}

}  // namespace

void SetEmptyCache(EmptyCache empty_cache) { the_empty_cache = empty_cache; }

absl::StatusOr<std::shared_ptr<void>> AllocateMakingRoom(Stream& stream, size_t bytes) {
  absl::StatusOr<std::shared_ptr<void>> memory = stream.Allocate(bytes);
  return absl::IsResourceExhausted(memory.status()) && MakeRoom() ? stream.Allocate(bytes) : memory;
}

absl::StatusOr<size_t> FreeBytes(const Gpu& gpu, size_t wanted) {
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(gpu.Call(&Driver::get_memory, &free, &total));
  if (free < wanted && MakeRoom()) RETURN_IF_ERROR(gpu.Call(&Driver::get_memory, &free, &total));
  return free;
}

void AskForRoom() { asked = true; }

void MakeRoomIfAsked() {
  if (asked.exchange(false)) MakeRoom();
}

}  // namespace lightship::collective::cuda
