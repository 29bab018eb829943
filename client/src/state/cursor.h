#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "client/src/state/checksum.h"
#include "client/src/state/registry.h"

namespace lightship::client {

// The ranges of memory that a transfer sends or fills, in order. None is empty.
using Regions = std::vector<std::span<std::byte>>;

// Appends the snapshot's contents, in the order in which a heal carries them.
void AppendContents(Snapshot& snapshot, Regions& regions);

// Walks through regions as a socket takes or fills them. It checksums each part right after the
// kernel has copied it, while it is still in the cache.
class Cursor {
 public:
  // `regions` must outlive this. `checksum` covers whatever came before them.
  explicit Cursor(const Regions& regions, Checksum checksum = {});

  bool done() const { return region_ == regions_->size(); }

  // Returns the next bytes to send or fill. The result is valid until the next call.
  std::span<iovec> Next();

  // Moves past the first `bytes` of what Next returned, and adds them to the checksum.
  void Advance(size_t bytes);

  uint64_t checksum() const { return checksum_.value(); }

 private:
  const Regions* regions_;
  size_t region_ = 0;
  size_t offset_ = 0;
  Checksum checksum_;
  std::array<iovec, 64> next_ = {};  // Small tensors share a system call.
};

}  // namespace lightship::client
