#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/lighthouse/roster.h"
#include "lightship/v1/record.pb.h"

// Who is in the next quorum, and with which part. All the replicas passed in are ready.
namespace lightship::protocol {

// The state that all the replica's ranks have, or nothing if they differ or it is damaged.
std::optional<v1::Position> PositionOf(const Replica& replica);

// The replica with the highest position, or null if none has any.
const Replica* BestSource(const std::vector<const Replica*>& replicas);

struct Selection {
  std::vector<const Replica*> holders;
  std::vector<const Replica*> healers;

  size_t size() const { return holders.size() + healers.size(); }
};

// Picks from `all` up to max_replicas, the last epoch's members first. Healers get in only with
// `admit_healers`, and those held back not at all, unless the quorum needs them.
Selection Select(const v1::Settings& settings, Selection all, bool admit_healers, Time now);

struct NewEpoch {
  v1::Plan plan;
  std::vector<v1::Member> members;
};

// `record` is as it stands before the new epoch. The quorum starts from the first holder's state,
// which becomes that of `lineage`.
NewEpoch PlanEpoch(const v1::JobRecord& record, const Selection& selection, uint64_t epoch,
                   uint64_t lineage);

}  // namespace lightship::protocol
