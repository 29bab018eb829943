#include "client/src/state/hashing.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "client/src/state/checksum.h"
#include "client/src/state/staging.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/collective/memory.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

// Less than this is hashed in about the time that it takes to start a thread.
constexpr uint64_t kLargeBytes = 1 << 20;
// A cancellation is seen after this many elements.
constexpr size_t kStretchCount = 2 << 20;

}  // namespace

Hashing::Hashing(SavedState saved, std::optional<uint64_t> sample, bool beside)
    : saved_(std::move(saved)), sample_(sample) {
  uint64_t bytes = 0;
  auto traits = saved_.traits.begin();
  for (const auto& [name, state] : saved_.snapshot) {
    for (size_t i = 0; i < state.tensors.size(); ++i) {
      const Tensor& tensor = state.tensors[i].tensor;
      const size_t to_read = PartToRead(tensor, traits->tensors[i]).bytes();
      provisional_ = provisional_ || to_read < tensor.bytes();
      bytes += to_read;
    }
    ++traits;
  }
  const auto hash = [this] { result_ = base::CatchAsStatus([this] { return HashAll(); }); };
  if (beside && bytes >= kLargeBytes) {
    if (auto thread = base::StartThread("lightship-audit", hash); thread.ok()) {
      thread_ = *std::move(thread);
      provisional_ = true;
      return;
    }
  }
  hash();
}

absl::StatusOr<std::vector<NamedHash>> Hashing::Take() {
  const base::MutexLock lock(mutex_);
  if (thread_.joinable()) thread_.join();
  return std::move(result_);
}

void Hashing::Cancel() {
  cancelled_ = true;
  const base::MutexLock lock(mutex_);
  if (thread_.joinable()) thread_.join();
}

Tensor Hashing::PartToRead(const Tensor& tensor, const TensorTraits& traits) const {
  if (!sample_ || !traits.frozen || tensor.bytes() < kLargeBytes) return tensor;
  const uint64_t part = *sample_ % kFrozenSamples;
  const size_t first = tensor.count() * part / kFrozenSamples;
  return tensor.Slice(first, tensor.count() * (part + 1) / kFrozenSamples - first);
}

absl::StatusOr<std::vector<NamedHash>> Hashing::HashAll() const {
  std::vector<NamedHash> hashes;
  GpuHashes on_gpus;
  auto next = saved_.traits.begin();
  for (const auto& [name, state] : saved_.snapshot) {
    const StateTraits& traits = *next++;
    if (!traits.replicated) continue;
    // A callback that walks a hash table may list the same tensors in another order on each rank.
    std::vector<size_t> order(state.tensors.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&tensors = state.tensors](size_t i) -> const std::string& {
      return tensors[i].name;
    });
    for (const size_t i : order) {
      const auto& [part, tensor] = state.tensors[i];
      const Tensor to_read = PartToRead(tensor, traits.tensors[i]);
      // The seed tells apart equal bytes of different types. The device makes no difference.
      const auto seed = static_cast<uint64_t>(tensor.type());
      NamedHash& named = hashes.emplace_back(NamedHash{PathOf(name, part)});
      if (collective::OnGpu(tensor)) {
        on_gpus.Add({to_read, seed}, hashes.size() - 1);
      } else {
        ASSIGN_OR_RETURN(named.hash, HashInStretches(to_read, seed));
      }
    }
    if (traits.plain) continue;
    hashes.push_back({name + " (metadata)", ChecksumOf(net::BytesOf(state.metadata))});
  }
  RETURN_IF_ERROR(
      base::Annotate(on_gpus.Finish([&](size_t i, uint64_t hash) { hashes[i].hash = hash; }),
                     "cannot hash the state on the GPU"));
  return hashes;
}

absl::StatusOr<uint64_t> Hashing::HashInStretches(const Tensor& tensor, uint64_t seed) const {
  Checksum checksum(seed);
  for (size_t first = 0; first < tensor.count(); first += kStretchCount) {
    if (cancelled_) return absl::CancelledError("the audit was given up");
    checksum.Add(MemoryOf(tensor.Slice(first, std::min(kStretchCount, tensor.count() - first))));
  }
  return checksum.value();
}

}  // namespace lightship::client
