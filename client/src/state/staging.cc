#include "client/src/state/staging.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"

namespace lightship::client {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;

size_t Padded(size_t bytes) {
  return (bytes + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
}

absl::Status NoRoom(uint64_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrCat("no memory for a copy of ", bytes,
                   " bytes of state; a rank needs room for its state twice over to be healed"));
}

// Null if the memory cannot be had.
std::shared_ptr<void> Allocate(size_t bytes) {
  if (bytes < kHugePageBytes) {
    return {std::aligned_alloc(kStagingAlignment, std::max(bytes, kStagingAlignment)), std::free};
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  // Faulting small pages in would take longer than the transfer itself.
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

uint64_t PhysicalMemory() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

}  // namespace

absl::StatusOr<State> Stage(const StateLayout& layout) {
  size_t bytes = 0;
  for (const TensorLayout& tensor : layout.tensors) bytes += Padded(tensor.bytes());
  try {
    State state = {.metadata = std::string(layout.metadata_bytes, '\0'), .owner = Allocate(bytes)};
    if (state.owner == nullptr) return NoRoom(bytes);
    auto* next = static_cast<std::byte*>(state.owner.get());
    state.tensors.reserve(layout.tensors.size());
    for (const TensorLayout& tensor : layout.tensors) {
      state.tensors.push_back({tensor.name, Tensor(next, tensor.count, tensor.type)});
      next += Padded(tensor.bytes());
    }
    return state;
  } catch (const std::bad_alloc&) {
    return NoRoom(bytes + layout.metadata_bytes);
  }
}

absl::StatusOr<Snapshot> Stage(const Manifest& manifest) {
  // The kernel would promise this much in parts, and kill the process as it filled them.
  ASSIGN_OR_RETURN(const uint64_t bytes, ContentBytes(manifest));
  if (bytes > PhysicalMemory()) return NoRoom(bytes);
  Snapshot snapshot;
  for (const auto& [name, layout] : manifest) {
    ASSIGN_OR_RETURN(snapshot[name], Stage(layout));
  }
  return snapshot;
}

}  // namespace lightship::client
