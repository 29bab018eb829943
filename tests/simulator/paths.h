#pragma once

#include <array>
#include <cstdint>

// The rare turns of the protocol. A sweep that never takes one has not tested it.
namespace lightship::sim {

enum class Path : uint8_t {
  kHandover,
  kTwoLeaders,
  kTermBehind,
  kWriteFenced,
  kLateWriteLanded,
  kCommitInDoubt,
  kCommitLearnedFromRank,
  kFalseForDroppedRank,
  kInheritedEpochChanged,
  kEndingUnknown,
  kEpochForgotten,
  kEpochRunLate,
  kRollback,
  kBlockingHeal,
  kOverlappedHeal,
  kPartialCollective,
  kBatchesKept,
  kBatchesReturned,
  kStraggler,
  kMismatch,
  kDiverged,
  kHeldBack,
  kDrained,
  kRetired,
  kJobFailed,
  kFinishedElsewhere,
  kLaterLeaderFound,
  kVotesRelayedTogether,
  kSidecarLostStream,
  kLargeQuorum,
};

inline constexpr std::array kPathNames = {
    "a new lighthouse takes over a running epoch",
    "a deposed lighthouse announces a commit",
    "a lighthouse meets a rank from a later term",
    "a deposed lighthouse's write is refused",
    "a write lands after it timed out",
    "a commit in doubt is resolved (rule 5)",
    "a lighthouse learns of a commit from a rank (rule 6)",
    "a dropped rank gets false for a committed step",
    "an inherited epoch ends for a change of members (rule 7)",
    "an epoch's ending is unknown",
    "a rank's epoch was wiped from the store",
    "a rank runs an epoch that is long over",
    "a rollback",
    "a blocking heal",
    "an overlapped heal",
    "a collective completes on some ranks only",
    "a survivor keeps its gradients",
    "a lost replica's batches are handed out again",
    "a straggler is dropped",
    "a mismatch of collectives",
    "the audit finds a minority",
    "a replica is held back",
    "a drain",
    "an old process is retired",
    "a job fails",
    "a rank is told that the job finished elsewhere",
    "a probe finds a later leader",
    "a sidecar sends the votes of several ranks together",
    "a sidecar with ranks loses its stream",
    "a quorum of more than 32 replicas",
};
static_assert(kPathNames.size() == static_cast<size_t>(Path::kLargeQuorum) + 1);

}  // namespace lightship::sim
