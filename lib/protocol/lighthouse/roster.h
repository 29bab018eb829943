#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "lib/protocol/lighthouse/leader_context.h"
#include "lib/protocol/lighthouse/replica.h"
#include "lightship/v1/operator.pb.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// The processes of one job: which is which rank of which replica, on which session, and what it
// last reported.
class Roster {
 public:
  // What an arriving process means for the replica whose name it gives.
  enum class Arrival : uint8_t {
    kFits,      // Its rank is free, or is its own.
    kReplaces,  // It is newer than the process that has its rank. Call Retire before Attach.
    kRetired,   // A newer process has already replaced it.
  };

  // How a report changed its replica.
  struct Change {
    bool readiness = false;  // It has become ready, or has ceased to be.
    bool arrived = false;    // It is ready for the first time.
  };

  // An epoch that named a rank, and that has been followed by another before the rank entered it.
  struct MissedEpoch {
    const v1::Plan* plan = nullptr;
    const v1::Member* member = nullptr;
  };

  // Both arguments must outlive this.
  Roster(const v1::JobRecord& record, const LeaderContext& leader)
      : record_(record), leader_(leader) {}

  // Enters the members of a record that has just been loaded, and returns them by index. An entry
  // is null if that member does not fit the record's settings, or the roster's limit.
  std::vector<Replica*> Load();

  // Returns the members of the epoch that has just been recorded, by index, and ends their wait.
  std::vector<Replica*> TakeIntoQuorum();
  // The same for an epoch that an earlier leader prepared. An entry is null if that member's
  // processes have been replaced.
  std::vector<Replica*> TakeIntoPreparedQuorum();

  // Finds or makes the entry for a name. Its address does not change until Prune or Clear.
  absl::StatusOr<Replica*> Entry(const std::string& name);

  // `fresh` says that no lighthouse has welcomed the process before.
  static Arrival Classify(const Replica& replica, uint32_t rank, const v1::Endpoint& endpoint,
                          bool fresh);

  // Forgets the replica's processes, and turns away those born before `birth` if they come back.
  // They must have been detached.
  void Retire(Replica& replica, uint64_t birth);

  // Gives a session to a rank that has none. If an earlier leader was asked to drain it, that
  // holds.
  void Attach(RankRef rank, SessionId session, const v1::Hello& hello);

  // Each forgets a rank's session and its report, and returns the session, which may be kNone.
  SessionId Detach(RankRef rank);
  std::vector<SessionId> DetachAll(Replica& replica);

  // For a detached rank: it may still be alive, and has heartbeat_timeout from now to come back.
  void AwaitReturn(RankRef rank);
  // For a detached rank: it is dead.
  static void MarkDead(RankRef rank);

  // True if the replica's ranks have yet to be told of a sibling's death. They then count as told.
  static bool ShouldCancelSiblings(Replica& replica);

  // Takes a report that has been validated. The ranks have consecutive places in it.
  Change OnReport(const RanksRef& from, const std::shared_ptr<const v1::Report>& report,
                  uint32_t first_place);
  void OnQuorumSent(SessionId session);
  // An operator asks for the replica to leave.
  void RequestDrain(Replica& replica) const;

  // Returns the ranks that count as alive and have been silent for heartbeat_timeout.
  std::vector<RankRef> Tick();

  // Forgets the names that have been out of use for longest, if there are many.
  void Prune();
  // Forgets all the replicas, which must have been detached.
  void Clear();

  std::optional<RankRef> Find(SessionId session) const;
  Replica* Find(const std::string& name);
  // The replicas with a live rank that matches the selector's replica, node and incarnations.
  std::vector<Replica*> Select(const v1::Selector& selector);

  std::map<std::string, Replica>& replicas() { return replicas_; }
  const std::map<std::string, Replica>& replicas() const { return replicas_; }

  // The rank belongs to a run that has finished or failed.
  bool closed(const RankState& rank) const;
  // The rank has been dead for long enough that all it sent to its peers has arrived.
  bool gone(const Replica& replica, uint32_t rank) const;
  bool any_gone(const Replica& replica) const;
  // A silence that no heartbeat's usual gap explains. It is half of heartbeat_timeout, or a little
  // more in a large job.
  Duration quiet_after() const;
  // One of its ranks has been silent for that long, or had been a moment ago.
  bool WasQuiet(const Replica& replica) const;
  // That is so of most of these, which may be null.
  bool MostlyQuiet(const std::vector<Replica*>& replicas) const;
  // The replica may be in a quorum, since it has not been drained and its run is not over.
  bool eligible(const Replica& replica) const;
  // The cordoned node that one of the replica's ranks is on, or null.
  const std::string* CordonOn(const Replica& replica) const;
  bool cordoned(const Replica& replica) const { return CordonOn(replica) != nullptr; }
  // Some rank is alive and could still train.
  bool in_use() const;

  // These two are for a rank that has reported. A rank runs every epoch that named it, however
  // late, because its siblings may be waiting for it inside that epoch.
  std::optional<MissedEpoch> FindMissedEpoch(const RankState& state, uint32_t rank) const;
  bool HasEpochToRun(const Replica& replica, uint32_t rank) const;

  // The highest epoch that any rank has entered. After a wipe it may be above the record's.
  uint64_t highest_epoch() const { return highest_epoch_; }
  // The furthest that any rank has known the job to be. After a wipe it may be past the record.
  uint64_t highest_step() const { return highest_step_; }
  // When a process last connected, or a replica first asked to join.
  Time last_arrival() const { return last_arrival_; }
  // When a rank was last alive, and when in_use() was last true.
  Time last_alive() const { return last_alive_; }
  Time last_in_use() const { return last_in_use_; }
  // When a rank last showed a reason for a long step: bytes that move, or an extended deadline.
  Time last_excuse() const { return last_excuse_; }

 private:
  static RankState& StateOf(RankRef rank) { return rank.replica->ranks[rank.rank]; }
  Replica& Add(const std::string& name);
  Replica* AddMember(const v1::Member& member);
  static void Take(RankRef rank, const v1::Endpoint& endpoint);
  void OnReport(RankRef rank, const std::shared_ptr<const v1::Report>& report, uint32_t place);
  bool full() const;
  bool AllAskToJoin(const RanksRef& changed) const;

  const v1::JobRecord& record_;
  const LeaderContext& leader_;
  std::map<std::string, Replica> replicas_;
  absl::flat_hash_map<SessionId, RankRef> sessions_;
  uint64_t highest_epoch_ = 0;
  uint64_t highest_step_ = 0;
  Time last_arrival_;
  Time last_alive_ = Time::min();
  Time last_in_use_;
  Time last_excuse_ = Time::min();
};

}  // namespace lightship::protocol
