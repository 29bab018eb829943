#include "client/src/state/cursor.h"

#include <algorithm>
#include <utility>

#include "client/src/state/staging.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

// The most that one system call moves. This fits in a core's cache beside the kernel's copy of it.
constexpr size_t kStretchBytes = 256 << 10;

}  // namespace

void AppendContents(Snapshot& snapshot, Regions& regions) {
  for (auto& [name, state] : snapshot) {
    if (!state.metadata.empty()) regions.push_back(net::WritableBytesOf(state.metadata));
    for (const State::Entry& entry : state.tensors) {
      if (entry.tensor.count() > 0) regions.push_back(MemoryOf(entry.tensor));
    }
  }
}

Cursor::Cursor(const Regions& regions, Checksum checksum)
    : regions_(&regions), checksum_(std::move(checksum)) {}

std::span<iovec> Cursor::Next() {
  const size_t most = std::min(next_.size(), regions_->size() - region_);
  size_t count = 0;
  for (size_t room = kStretchBytes; room > 0 && count < most; ++count) {
    const std::span rest = (*regions_)[region_ + count].subspan(count == 0 ? offset_ : 0);
    next_[count] = {rest.data(), std::min(rest.size(), room)};
    room -= next_[count].iov_len;
  }
  return {next_.data(), count};
}

void Cursor::Advance(size_t bytes) {
  while (bytes > 0) {
    const std::span region = (*regions_)[region_];
    const size_t passed = std::min(bytes, region.size() - offset_);
    checksum_.Add(region.subspan(offset_, passed));
    bytes -= passed;
    offset_ += passed;
    if (offset_ == region.size()) {
      ++region_;
      offset_ = 0;
    }
  }
}

}  // namespace lightship::client
