#include "lib/protocol/rank/state_hashes.h"

#include <xxhash.h>

#include <algorithm>
#include <span>
#include <utility>

#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/state_sketch.h"

namespace lightship::protocol {
namespace {

constexpr size_t kLastEntry = kMaxStateHashes - 1;

uint64_t Combine(uint64_t hash, uint64_t more) {
  return XXH3_64bits_withSeed(&more, sizeof more, hash);
}

// The hash of a list's last entry, with all that do not fit after it folded in.
uint64_t Folded(std::span<const v1::StateHash> hashes) {
  uint64_t folded = hashes[kLastEntry].hash();
  for (size_t i = hashes.size() - 1; i > kLastEntry; --i) {
    folded = Combine(folded, hashes[i].hash());
  }
  return folded;
}

HashList Listed(std::span<const v1::StateHash> hashes) {
  HashList list;
  for (const v1::StateHash& hash : hashes) {
    v1::StateHash& entry = *list.Add();
    entry.set_name(base::Printable(hash.name(), kMaxTextBytes));
    entry.set_hash(hash.hash());
  }
  return list;
}

HashList Reported(std::span<const v1::StateHash> hashes, bool may_sketch) {
  if (std::cmp_less_equal(hashes.size(), kMaxStateHashes)) return Listed(hashes);
  if (may_sketch) return SketchOf(Listed(hashes));
  HashList list = Listed(hashes.first(kLastEntry));
  v1::StateHash& last = *list.Add();
  last.set_name("the state that comes last by name");
  last.set_hash(Folded(hashes));
  return list;
}

}  // namespace

StateHashes::StateHashes(std::vector<v1::StateHash> hashes, Method method, bool may_sketch)
    : hashes_(std::move(hashes)), method_(method), may_sketch_(may_sketch) {
  for (size_t i = 0; i < std::min(hashes_.size(), kLastEntry); ++i) {
    combined_ = Combine(combined_, hashes_[i].hash());
  }
  if (hashes_.size() > kLastEntry) combined_ = Combine(combined_, Folded(hashes_));
}

void StateHashes::CopyTo(HashList& field) const {
  if (reported_.empty()) reported_ = Reported(hashes_, may_sketch_);
  field = reported_;
}

}  // namespace lightship::protocol
