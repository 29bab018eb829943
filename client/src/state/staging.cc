#include "client/src/state/staging.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "absl/strings/str_cat.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"

namespace lightship::client {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
// Small states share blocks of this size, so that they too get huge pages.
constexpr size_t kSharedBytes = 32 << 20;

size_t Padded(size_t bytes) {
  return (bytes + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
}

absl::Status NoRoom(uint64_t bytes) {
  return base::NoMemoryFor(
      absl::StrCat("a copy of ", bytes,
                   " bytes of state (a rank needs room for its state twice over to be healed)"));
}

// Null if the memory cannot be had.
std::shared_ptr<void> Allocate(size_t bytes) {
  if (bytes < kHugePageBytes) {
    void* memory = std::aligned_alloc(kStagingAlignment, std::max(bytes, kStagingAlignment));
    if (memory != nullptr) std::memset(memory, 0, bytes);
    return {memory, std::free};
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  // Faulting small pages in would take longer than the transfer itself.
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

size_t PaddedBytes(const StateLayout& layout) {
  size_t bytes = 0;
  for (const TensorLayout& tensor : layout.tensors) bytes += Padded(tensor.bytes());
  return bytes;
}

// Lays out states one after the other.
class Arena {
 public:
  // `bytes` is the padded size of all the states to come.
  explicit Arena(size_t bytes) : to_come_(bytes) {}

  absl::StatusOr<State> Place(const StateLayout& layout) {
    const size_t bytes = PaddedBytes(layout);
    try {
      if (block_ == nullptr || bytes > free_.size()) {
        const size_t size = std::max(bytes, std::min(to_come_, kSharedBytes));
        block_ = Allocate(size);
        if (block_ == nullptr) return NoRoom(size);
        free_ = {static_cast<std::byte*>(block_.get()), size};
      }
      to_come_ -= bytes;
      State state = {.metadata = std::string(layout.metadata_bytes, '\0'), .owner = block_};
      state.tensors.reserve(layout.tensors.size());
      for (const TensorLayout& tensor : layout.tensors) {
        state.tensors.push_back({tensor.name, Tensor(free_.data(), tensor.count, tensor.type)});
        free_ = free_.subspan(Padded(tensor.bytes()));
      }
      return state;
    } catch (const std::bad_alloc&) {
      return NoRoom(bytes + layout.metadata_bytes);
    }
  }

 private:
  size_t to_come_;
  std::shared_ptr<void> block_;
  std::span<std::byte> free_;
};

}  // namespace

absl::StatusOr<State> Stage(const StateLayout& layout) {
  return Arena(PaddedBytes(layout)).Place(layout);
}

absl::StatusOr<Snapshot> Stage(const Manifest& manifest) {
  RETURN_IF_ERROR(ContentBytes(manifest).status());
  size_t padded = 0;
  for (const auto& [name, layout] : manifest) padded += PaddedBytes(layout);
  Arena arena(padded);
  Snapshot snapshot;
  for (const auto& [name, layout] : manifest) {
    ASSIGN_OR_RETURN(snapshot[name], arena.Place(layout));
  }
  return snapshot;
}

}  // namespace lightship::client
