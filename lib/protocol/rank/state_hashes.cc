#include "lib/protocol/rank/state_hashes.h"

#include <xxhash.h>

#include <utility>

#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

uint64_t Combine(uint64_t hash, uint64_t more) {
  return XXH3_64bits_withSeed(&more, sizeof more, hash);
}

}  // namespace

StateHashes::StateHashes(std::vector<v1::StateHash> hashes, Method method)
    : hashes_(std::move(hashes)), method_(method) {
  // What does not fit in a report is folded into the last entry.
  for (; std::cmp_greater(hashes_.size(), kMaxStateHashes); hashes_.pop_back()) {
    v1::StateHash& last = hashes_[kMaxStateHashes - 1];
    last.set_name("the state that comes last by name");
    last.set_hash(Combine(last.hash(), hashes_.back().hash()));
  }
  for (v1::StateHash& hash : hashes_) hash.set_name(base::Printable(hash.name(), kMaxTextBytes));
}

uint64_t StateHashes::combined() const {
  uint64_t combined = 0;
  for (const v1::StateHash& hash : hashes_) combined = Combine(combined, hash.hash());
  return combined;
}

}  // namespace lightship::protocol
