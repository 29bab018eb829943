#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/base/text.h"
#include "lib/protocol/common/effects.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/heal_meter.h"
#include "lib/protocol/lighthouse/pace.h"
#include "lib/protocol/lighthouse/reputation.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// What the lighthouse knows of the process that is one rank of a replica. Only Roster writes it.
struct RankState {
  // It is empty until a process has taken this rank, and has only the birth of one that is known
  // from a large epoch's record.
  v1::Endpoint endpoint;
  std::string node;
  bool tests_links = false;  // It has that capability, and the next four are likewise.
  bool has_chunks = false;
  bool has_stripes = false;
  bool changes_quickly = false;
  bool shares_quorum = false;
  bool relayed = false;
  SessionId session = SessionId::kNone;
  bool alive = false;  // A rank stays alive for a while after a sidecar's stream has broken.
  Time stalled_since;  // When its reports last showed progress.
  uint64_t entered_epoch = 0;
  Time quorum_in_flight_until = Time::min();  // Until then its Quorum message is not repeated.
  uint64_t heal_bytes = 0;                    // The bytes that it has received in all its heals.
  uint64_t collective_bytes = 0;
  // The latest report of this session, or null. It may be its siblings' too, so OwnFigures must
  // read the numbers that differ between them.
  std::shared_ptr<const v1::Report> report;
  uint32_t place = 0;  // In that report.
};

// The processes that now go by one replica name. Any part of a job may read this. Each group of
// fields has one writer, and all start afresh when other processes take the name, except where
// noted.
struct Replica {
  bool whole() const { return alive_ranks == ranks.size(); }
  bool any_alive() const { return alive_ranks > 0; }
  Time longest_unheard_since() const { return std::ranges::min(heard); }
  bool uses_nccl() const {
    return std::ranges::any_of(
        ranks, [](const RankState& rank) { return rank.report && rank.report->uses_nccl(); });
  }
  // Its links have not been tested since it arrived or failed, or since its hold ran out.
  bool needs_link_test(Time now) const {
    return !links_tested_at ||
           (*links_tested_at < reputation.held_until() && !reputation.held(now));
  }

  // Written by Roster.
  std::string name;
  std::vector<RankState> ranks;
  // When each rank was last heard. It is apart from `ranks`, so that a tick can read it quickly.
  std::vector<Time> heard;
  // When one last spoke after a silence of Roster::quiet_after.
  Time heard_after_gap = Time::min();
  // These six sum up `ranks`, so that one rank's message need not cost a look at all of them.
  uint32_t alive_ranks = 0;
  uint32_t taken_ranks = 0;
  uint32_t asking_ranks = 0;   // Those whose report asks to join.
  uint32_t waiting_ranks = 0;  // Those whose report shows a collective that is running.
  uint64_t heal_bytes = 0;
  uint64_t eldest_birth = std::numeric_limits<uint64_t>::max();
  // For a rank's death, all the others have been told to stop the collectives that they are in.
  bool siblings_cancelled = false;
  uint64_t least_birth = 0;  // Older processes have been retired. This stays with the name.
  bool overlapped_heal = false;
  bool rolling_heal = false;
  bool hot_spare = false;
  bool generated_name = false;
  bool drain = false;       // One of its ranks or an operator has asked for it to leave.
  Time leave_by = kNever;   // Until then, its drain may wait for a successor that is starting.
  bool introduced = false;  // Its arrival has been reported.
  bool ready = false;       // All its ranks ask for a quorum, and have no earlier one to run first.
  Time ready_since;

  // Written by Membership: the replica's index in the latest epoch, if it is a member.
  std::optional<uint32_t> member;

  // Written by Admission.
  std::optional<v1::Dismissal> dismissal;  // Set once it has been drained or sent away.
  std::optional<Time> links_tested_at;
  std::optional<uint64_t>
      joined_at;          // Orders members by their first heal. 0 for a lineage's first.
  bool unproven = false;  // It has been healed, and has not contributed to a commit since.
  int strikes = 0;        // The aborts that it has been blamed for since its last commit.
  int failed_audits = 0;  // Since it last passed a regular one.
  Reputation reputation;  // This stays with the name.

  // Written by TimeRound, in speeds.h.
  Pace pace;

  // Written by JobStats. No decision depends on these.
  struct Stats {
    Time voted_at;
    Duration lateness{};
    std::optional<HealMeter> heal;  // Its latest heal.
    bool healing = false;           // That heal is not over.
  } stats;
};

// Lists the replicas for a message, such as "a, b and c".
inline std::string NamesOf(const std::vector<const Replica*>& replicas) {
  std::vector<std::string> names;
  names.reserve(replicas.size());
  for (const Replica* replica : replicas) names.push_back(replica->name);
  return base::ListOf(names);
}

// Lists the replica's ranks that are not alive, such as "b/1 and b/2". Empty if all are.
inline std::string MissingRanksOf(const Replica& replica) {
  // ListOf only counts all but the first few, so those need no names.
  constexpr size_t kMostNames = 8;
  std::vector<std::string> names(replica.ranks.size() - replica.alive_ranks);
  for (uint32_t rank = 0, named = 0; named < std::min(names.size(), kMostNames); ++rank) {
    if (!replica.ranks[rank].alive) names[named++] = RankName(replica.name, rank);
  }
  return base::ListOf(names);
}

// Some ranks of one replica.
struct RanksRef {
  Replica* replica = nullptr;
  std::vector<uint32_t> ranks;
};

// One rank of one replica.
struct RankRef {
  Replica* replica = nullptr;
  uint32_t rank = 0;

  const RankState& state() const { return replica->ranks[rank]; }
};

}  // namespace lightship::protocol
