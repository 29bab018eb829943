#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/base/clock.h"
#include "lib/protocol/lighthouse/job_view.h"

// Who is in the next quorum, and with which part. All the replicas passed in must be ready,
// or members of the running epoch whose ranks have all reported.
namespace lightship::protocol {

// The state that all the replica's ranks have, or nothing if they differ or it is damaged.
std::optional<v1::Position> PositionOf(const Replica& replica);

// The replica whose state is furthest ahead, or null if none has usable state. Among equals it is
// the first that is not held back.
const Replica* BestSource(const std::vector<const Replica*>& replicas, Time now);

// Whether the replica has live state from before the store was wiped, and is ahead of the job.
bool IsAheadFromBeforeWipe(const JobView& job, const Replica& replica);

// Whether a cordon keeps the replica, which must be ready, out of the next quorum. It keeps out no
// member, and nobody who has trained and whose state the job cannot do without.
bool KeptOutByCordon(const JobView& job, const Replica& replica);

struct Selection {
  std::vector<const Replica*> holders;
  std::vector<const Replica*> healers;  // These lack the state, and are to be healed.
  // The one holder is draining, and the epoch only passes its state on. It may be of any size.
  bool handover = false;
  std::vector<const Replica*> spares;  // Hot ones that have the state. Only Select lists them.

  size_t size() const { return holders.size() + spares.size() + healers.size(); }
};

// Picks up to max_replicas from `all`, the last epoch's members first, and then the hot spares.
// Healers get in only if they are `welcome` and have tested links, and replicas that are held back
// not at all, unless min_replicas needs them.
Selection Select(const v1::Settings& settings, Selection all,
                 absl::FunctionRef<bool(const Replica&)> welcome, Time now);

// Whether the replica has been a rolling member, and has applied every update since.
bool HasRolledAlong(const JobView& job, const Replica& replica);

// The running epoch should end with the commit that is due, so that a rolling member can be healed.
bool RollingIsOver(const JobView& job);

// Lists the latest epoch's members by their parts, such as "a and b, healing c".
std::string DescribeMembers(const JobView& job);

// While an epoch runs: its members, and the newcomers whose links to them must be tested. Empty if
// there is no such newcomer.
std::vector<LinkSurvey::Entrant> NewcomersToTest(const JobView& job);

// Plans the epoch that follows the job's latest. It starts from the first holder's state, which
// becomes the state of `lineage`.
NewEpoch PlanEpoch(const JobView& job, const Selection& selection, uint64_t lineage);

// While an epoch runs: the one that would follow the open round's commit, if nothing changed until
// then. Nothing if some member could not be named in it without having asked.
std::optional<NewEpoch> PlanAhead(const JobView& job);

// What the record must keep of the latest epoch's `ending`, for members that have yet to act on it.
std::optional<v1::PastEpoch> EndingToKeep(const JobView& job, const v1::PastEpoch& ending);

// Says which committed steps `plan` gives up, or returns an empty string if it gives up none.
std::string DescribeRollback(const JobView& job, const Selection& selection, const v1::Plan& plan);

}  // namespace lightship::protocol
