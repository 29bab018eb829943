#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/collective/cuda/hash.h"

struct XXH3_state_s;

namespace lightship::client {

// xxHash3, 64 bits. It finds accidents, not forgeries.
uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t seed = 0);

// The same for bytes that come in parts. Where they are split makes no difference.
class Checksum {
 public:
  Checksum() : Checksum(0) {}
  explicit Checksum(uint64_t seed);

  void Add(std::span<const std::byte> bytes);
  uint64_t value() const;

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };
  std::unique_ptr<XXH3_state_s, Free> state_;
};

// The checksum of the parts' bytes in order, which are read to the host if they are not there.
absl::StatusOr<uint64_t> HashOnHost(const std::vector<Tensor>& parts, uint64_t seed = 0);

// Collects tensors on GPUs, to take their checksums there all at once. If a GPU is too full for
// that, the host takes them.
class GpuHashes {
 public:
  void Add(const collective::cuda::HashInput& input, size_t place) {
    inputs_.push_back(input);
    places_.push_back(place);
  }

  // Blocks, and calls `take` with each one's place and checksum.
  absl::Status Finish(absl::FunctionRef<void(size_t, uint64_t)> take) const;

 private:
  std::vector<collective::cuda::HashInput> inputs_;
  std::vector<size_t> places_;
};

}  // namespace lightship::client
