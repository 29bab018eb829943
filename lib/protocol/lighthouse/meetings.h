#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lightship/v1/agent.pb.h"

namespace lightship::protocol {

// Brings together the agents of each replica that spans nodes, and tells them when to start their
// ranks again. It has no socket, thread or clock, and stores nothing: a new leader learns it all
// from the agents' next requests.
//
// A passing silence never ends a meeting, because its ranks may hold the only state through an
// outage. It ends when one of its agents says so, or when another agent has come to take a place in
// it.
class Meetings {
 public:
  // An agent that has missed its requests for this long is taken to be gone.
  static constexpr Duration kSilence = std::chrono::seconds(5);
  // After this long, the agents that were grouped with a silent one are freed to group anew. It is
  // the default of the ranks' own patience with an outage.
  static constexpr Duration kLongestOutage = std::chrono::minutes(10);
  static constexpr size_t kMostAgentsPerJob = 1 << 16;
  static constexpr size_t kMostAgents = 1 << 18;

  // What the rest of the lighthouse knows of a request's job and node.
  struct Facts {
    bool finished = false;
    bool cordoned = false;
  };

  static absl::Status Validate(const v1::MeetRequest& request);

  // `request` must be valid. ResourceExhausted if there are too many agents, and Aborted for one
  // that waits for a place that a younger one has.
  absl::StatusOr<v1::MeetResponse> Meet(const v1::MeetRequest& request, Facts facts, Time now);

 private:
  // An agent whose ranks have yet to start.
  struct Waiter {
    std::optional<uint32_t> place;
    v1::Meeting offer;
    Time heard;
    bool vacancy_made = false;  // A meeting has been ended so that it can take a place.
  };

  // A waiter that has been given a meeting, and may not have heard.
  struct Invitation {
    v1::Meeting meeting;
    Time made;
  };

  struct Node {
    Time heard;
    Time heard_since;  // When its last silence ended.
    bool drained = false;
  };

  struct Meeting {
    std::map<uint32_t, Node> nodes;  // By place.
    Time heard;
    bool finishing = false;  // One node has finished, and the others may still be saving.
    std::string ending;      // Why it is over. Empty until then.
  };

  // The youngest agent that has asked for a place.
  struct Claimant {
    uint64_t agent = 0;
    Time born;
    Time heard;
  };

  // The agents that may meet one another. Waiters and invitations are kept by ticket.
  struct Pool {
    std::map<uint64_t, Waiter> waiters;
    std::map<uint64_t, Invitation> invitations;
    std::map<uint64_t, Meeting> meetings;
    std::map<uint32_t, Claimant> claimants;  // By place.
  };

  // A run, a replica's name and a number of nodes.
  using PoolKey = std::tuple<std::string, std::string, uint32_t>;

  // Tickets are what is counted against the limits. So one may name only one pool and two meetings:
  // the one that its agent has left, and the one that it enters.
  struct Ticket {
    PoolKey pool;
    std::set<uint64_t> meetings;
    Time heard;
  };

  struct JobPools {
    std::map<PoolKey, Pool> pools;
    std::map<uint64_t, Ticket> tickets;
  };

  absl::StatusOr<Pool*> Admit(const v1::MeetRequest& request, Time now);
  // False if a younger agent, which is still there, has the place that this one asks for.
  bool Claim(Pool& pool, const v1::MeetRequest& request, Time now) const;
  v1::MeetResponse Wait(Pool& pool, const v1::MeetRequest& request, Time now) const;
  v1::MeetResponse Attend(Pool& pool, const v1::MeetRequest& request, Time now) const;
  // Forms a meeting if enough agents wait. Returns how many places are still empty.
  size_t Form(Pool& pool, uint32_t nodes, Time now) const;
  static void End(Pool& pool, uint64_t meeting, const char* why, Time now);
  // Forgets the agents that are long gone.
  void Sweep(Time now);

  // These two grow with the number of agents, so that the requests each second do not.
  Duration interval() const;
  Duration silence() const { return kSilence + 2 * interval(); }

  std::map<std::string, JobPools> jobs_;
  size_t agents_ = 0;  // The tickets of all jobs.
  Time next_sweep_ = Time::min();
};

}  // namespace lightship::protocol
