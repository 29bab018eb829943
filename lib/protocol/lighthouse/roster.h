#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

struct RankState {
  v1::Endpoint endpoint;  // With no incarnation while the slot is empty.
  std::string node;
  SessionId session = SessionId::kNone;
  bool alive = false;  // It may be, for a while, without a session.
  Time heard;
  Time stalled_since;  // When its reports last showed progress.
  uint64_t entered_epoch = 0;
  Time quorum_in_flight_until = Time::min();
  uint64_t heal_bytes = 0;  // In all its life.
  bool awaits_state = false;
  std::shared_ptr<const v1::Report> report;  // The latest of this session, or null.
};

// The processes that now go by one replica name.
struct Replica {
  // Every rank is alive.
  bool whole() const;
  bool any_alive() const;

  std::string name;
  std::vector<RankState> ranks;
  std::optional<uint32_t> member;  // Its index in the latest epoch.
  bool overlapped_heal = false;
  bool drain = false;
  bool introduced = false;  // Its arrival has been reported.
  std::optional<v1::Dismissal> dismissal;

  // All its ranks ask for a quorum, and have none to run first.
  bool ready = false;
  Time ready_since;
  // It failed an audit, and has not passed a regular one since.
  bool suspect_state = false;

  // For onlookers. No rule reads these.
  Time voted_at;
  Duration lateness{};
  Time healed_at;
  uint64_t bytes_before_heal = 0;

  // What belongs to the name, and passes to the processes that take it over.
  struct Reputation {
    uint64_t least_birth = 0;  // Older processes have been retired.
    int strikes = 0;
    int holds = 0;
    Time held_until = Time::min();
  } reputation;
};

// Which process is which rank of which replica.
class Roster {
 public:
  struct Seat {
    Replica* replica = nullptr;
    uint32_t rank = 0;

    RankState& state() const { return replica->ranks[rank]; }
  };

  enum class Arrival : uint8_t {
    kFits,
    kReplaces,  // Call Retire first.
    kRetired,
  };

  // Finds or makes the entry for a name. Its address does not change until Prune or Clear.
  absl::StatusOr<Replica*> Entry(const std::string& name, uint32_t ranks, Time now);

  static Arrival Judge(const Replica& replica, uint32_t rank, const v1::Endpoint& endpoint);

  // Empties all the slots, which must have no sessions, for a process born at `birth`.
  static void Retire(Replica& replica, uint64_t birth, Time now);

  void Attach(const Seat& seat, SessionId session, const v1::Endpoint& endpoint, Time now);
  // Forgets the rank's session, and returns it.
  SessionId Detach(const Seat& seat);
  // For a detached rank.
  static void MarkDead(const Seat& seat);

  std::optional<Seat> Find(SessionId session) const;
  Replica* Find(const std::string& name);

  // Forgets the longest gone of the names that are not in use.
  void Prune();
  // No rank may have a session.
  void Clear() { replicas_.clear(); }

  std::map<std::string, Replica>& replicas() { return replicas_; }
  const std::map<std::string, Replica>& replicas() const { return replicas_; }

 private:
  std::map<std::string, Replica> replicas_;
  std::unordered_map<SessionId, Seat> seats_;
};

}  // namespace lightship::protocol
