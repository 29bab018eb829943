#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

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

}  // namespace lightship::client
