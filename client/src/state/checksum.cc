#include "client/src/state/checksum.h"

#include <xxhash.h>
// Turns the calls below into ones that pick AVX2 or AVX-512 at run time, with the same results.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::client {

uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

Checksum::Checksum(uint64_t seed) : state_(XXH3_createState()) {
  INVARIANT(state_ != nullptr);
  XXH3_64bits_reset_withSeed(state_.get(), seed);
}

void Checksum::Add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(state_.get()); }

void Checksum::Free::operator()(XXH3_state_s* state) const { XXH3_freeState(state); }

absl::StatusOr<uint64_t> HashOnHost(const std::vector<Tensor>& parts, uint64_t seed) {
  Checksum hash(seed);
  for (const Tensor& part : parts) {
    RETURN_IF_ERROR(collective::ReadBytes(part, [&](auto bytes) { hash.Add(bytes); }));
  }
  return hash.value();
}

absl::Status GpuHashes::Finish(absl::FunctionRef<void(size_t, uint64_t)> take) const {
  const absl::StatusOr<std::vector<uint64_t>> hashes = collective::cuda::HashOnGpus(inputs_);
  if (!absl::IsResourceExhausted(hashes.status())) RETURN_IF_ERROR(hashes.status());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& [tensor, seed] = inputs_[i];
    ASSIGN_OR_RETURN(const uint64_t hash, hashes.ok() ? (*hashes)[i] : HashOnHost({tensor}, seed));
    take(places_[i], hash);
  }
  return absl::OkStatus();
}

}  // namespace lightship::client
