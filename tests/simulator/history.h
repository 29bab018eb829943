#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lightship/v1/record.pb.h"
#include "tests/simulator/world.h"

namespace lightship::sim {

// The promises, by the names that failures give them.
inline constexpr const char* kOneVerdict = "one verdict";
inline constexpr const char* kMetricsHeard = "a commit comes with its metrics";
inline constexpr const char* kUnanimous = "a commit needs every yes";
inline constexpr const char* kOneContinuation = "ranks agree on whether an epoch goes on";
inline constexpr const char* kSiblingsInStep = "siblings run the same attempts";
inline constexpr const char* kEqualState = "equal state at equal steps";
inline constexpr const char* kAudited = "no difference passes an audit";
inline constexpr const char* kEveryBatchOnce = "every batch once";
inline constexpr const char* kNoLostWork = "no lost work";
inline constexpr const char* kEpochsGrow = "epochs only grow";
inline constexpr const char* kTermsGrow = "terms only grow";
inline constexpr const char* kStoredFirst = "stored before it is announced";
inline constexpr const char* kSecretKept = "an encrypted job's secret is never stored";
inline constexpr const char* kEndingStands = "an ending stands";
inline constexpr const char* kHolderKeepsLineage = "no lineage begins while a holder is connected";
inline constexpr const char* kLastHolderStays = "the last holder is never sent away";
inline constexpr const char* kQuorumSize = "quorum size";
inline constexpr const char* kNoNeedlessError = "no trainer fails without cause";
inline constexpr const char* kNoNeedlessHeal = "no replica is healed whose state was current";
inline constexpr const char* kPartialIsNoHolder = "partial state is never taken for whole";
inline constexpr const char* kNoMissedUpdate = "those that follow the job miss no update";
inline constexpr const char* kJoinStallsNobody = "a join stalls nobody";
inline constexpr const char* kNoIdleEpochs = "epochs do not change for nothing";
inline constexpr const char* kOrdersLast = "a stored cordon or drain lasts";
inline constexpr const char* kCordonHolds = "no newcomer gets past a cordon";
inline constexpr const char* kHealthyGoOn = "the healthy go on";
inline constexpr const char* kBoundedCost = "a fault costs little";
inline constexpr const char* kWellFormed = "effects are well formed";
inline constexpr const char* kProgress = "progress";

// What the store has seen of one job, wipes notwithstanding.
struct History {
  struct Epoch {
    v1::Plan plan;
    std::vector<v1::Member> members;
    uint64_t term = 0;      // That started it, or prepared it.
    bool taken_up = false;  // It was started by a later lighthouse than the one that prepared it.
    std::optional<v1::PastEpoch> ending;
    uint64_t ending_term = 0;
    // The most commits that any rank has acted on.
    uint64_t commits_heard = 0;
    // The commit, counted from 1, with which a later lighthouse ended it and dropped a member.
    uint64_t commit_without_votes = 0;
    std::optional<v1::PreparedChange> prepared;
    bool ended_as_prepared = false;  // `ending` was announced, and the store has only `prepared`.
    // The replicas that were lost or held back during it, or before the next began.
    std::set<std::string> at_fault;

    // A later lighthouse than the one that started it has ended it without this replica.
    bool dropped_in_failover(const std::string& replica) const;
  };
  // A record's random identifier, and an epoch's number.
  using Key = std::pair<uint64_t, uint64_t>;

  Epoch* Find(uint64_t history, uint64_t epoch);

  template <typename... Parts>
  void Breach(const char* promise, const Parts&... detail) const {
    if (!forked) world.Violate(promise, absl::StrCat(latest.job(), ": ", detail...));
  }

  World& world;
  std::map<Key, Epoch> epochs;
  v1::JobRecord latest;
  // The highest term that has written each identifier.
  std::map<uint64_t, uint64_t> terms;
  bool wiped = false;
  bool record_wiped = false;  // Nothing has been stored since the last wipe.
  // After a wipe nothing fences a deposed lighthouse, and one has written its stale record back.
  bool forked = false;
  // The closure of the first finish.
  std::optional<v1::Closure> finish;
  // The most aborts that have come in a row, and the run so far.
  uint32_t most_aborts = 0;
  uint32_t aborts = 0;
  bool any_unknown = false;
  bool finished_whole = false;  // A rank with whole state has said that the job is complete.
  // How often each set of members and parts has had an epoch, since something went wrong or a new
  // process got in.
  std::map<std::string, int> quorums;
  std::set<uint64_t> members;  // All there have been, by the incarnation of their rank 0.
};

}  // namespace lightship::sim
