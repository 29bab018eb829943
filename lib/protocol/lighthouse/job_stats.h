#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/job_view.h"

namespace lightship::protocol {

// Times a job's votes, heals and commits, for events and status. No decision depends on it.
class JobStats {
 public:
  void OnLoaded(Time now) { committed_at_ = now; }
  static void OnEpochStart(const JobView& job);

  // Takes the one report of some of a member's ranks. `had_voted` says whether the open round had
  // their yes before.
  static void OnReport(const JobView& job, const RanksRef& from, bool had_voted);
  // All the votes on the open round have come.
  static void OnAllVoted(const JobView& job);

  // Builds the event for the job's latest commit.
  Event OnCommit(const JobView& job);
  // Builds the event for the abort that has just ended the epoch.
  Event OnAbort(const JobView& job, const v1::Cause& cause);
  // Builds an event for each member that the running epoch has healed, and ends those heals.
  static std::vector<Event> HealEvents(const JobView& job);

  // The bytes that the replica has received in its latest heal.
  static uint64_t HealBytes(const Replica& replica);
  // The epoch waits for this member to get the state.
  static bool AwaitsState(const Replica& replica);
  // Where a member that is being healed gets the state, such as "a and c" or "a through b".
  static std::string DescribeSources(const JobView& job, const Replica& member);
  // Whether the member contributes, or will once this epoch has healed it.
  static bool CountsForQuorum(const JobView& job, uint32_t index);

  // When the job last committed, or else when it was loaded.
  Time committed_at() const { return committed_at_; }
  const std::string& last_abort() const { return last_abort_; }

 private:
  Time committed_at_;
  std::string last_abort_;
};

}  // namespace lightship::protocol
