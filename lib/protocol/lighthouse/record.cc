#include "lib/protocol/lighthouse/record.h"

#include <algorithm>

#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {

const v1::PastEpoch* LatestEnding(const v1::JobRecord& record) {
  if (record.past().empty()) return nullptr;
  const v1::PastEpoch& latest = *record.past().rbegin();
  return latest.epoch() == record.plan().epoch() ? &latest : nullptr;
}

const v1::PastEpoch* FindEnding(const v1::JobRecord& record, uint64_t epoch) {
  const auto found = std::find_if(record.past().rbegin(), record.past().rend(),
                                  [&](const v1::PastEpoch& past) { return past.epoch() == epoch; });
  return found == record.past().rend() ? nullptr : &*found;
}

uint32_t HoldersAtEnd(const v1::JobRecord& record) {
  const v1::PastEpoch* ending = LatestEnding(record);
  return HoldersAfter(record.plan(), ending != nullptr ? ending->commits() : 0);
}

uint32_t MostReplicas(const v1::Settings& settings) {
  return std::min(kMaxReplicas, kMaxRanksPerJob / settings.ranks_per_replica());
}

uint32_t MostMembers(const v1::Settings& settings) {
  const uint32_t limit = settings.max_replicas() != 0 ? settings.max_replicas() : kMaxReplicas;
  return std::min(limit, kMaxBatchesPerStep / std::max(settings.batches_per_replica(), 1U));
}

}  // namespace lightship::protocol
