#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lightship/v1/session.pb.h"

// What the lighthouse's state machine asks of the world, and what it tells onlookers.
namespace lightship::protocol {

// One rank's channel on one stream. Chosen by the driver, and never used twice.
enum class SessionId : uint64_t { kNone = 0 };

// A stored value. The version is opaque, and never comes back once it has changed, not even after
// the store is wiped. An empty version means that the key does not exist.
struct Versioned {
  std::string value;
  std::string version;
};

// Keys have at most 63 characters of a-z, 0-9 and '-'. The driver answers each request once, in
// bounded time, and there is at most one unanswered request per key.
//
// A read gives the value. A write is a compare-and-swap: it gives the new version, Aborted if the
// key is not at `expected_version`, or any other error if it may or may not land, now or later.
// DataLoss means that what is stored is damaged.
struct StoreRequest {
  std::string key;
  std::optional<std::string> value;  // Unset for a read.
  std::string expected_version;
};
using StoreReply = absl::StatusOr<Versioned>;

struct JobId {
  std::string job;
  std::string run_id;

  friend auto operator<=>(const JobId&, const JobId&) = default;
};

struct Event {
  enum class Kind : uint8_t {
    kLeading,
    kStandingBy,
    kStoreFailed,
    kStoreRecovered,
    kRefused,    // A rank was turned away.
    kArrived,    // A new replica asks to join.
    kWaiting,    // No quorum can form, and the text says why.
    kFormed,     // An epoch starts.
    kCommitted,  // One for every step, with no text.
    kAborted,
    kHealed,
    kLost,
    kHeldBack,
    kDiverged,
    kDrained,
    kRolledBack,
    kFinished,
    kFailed,
    kInherited,  // An unfinished job comes from an earlier term. It has no text.
  };

  Kind kind = Kind::kLeading;
  JobId job;            // Empty if it is about the lighthouse.
  std::string replica;  // Empty unless it is about one.
  uint64_t epoch = 0;
  uint64_t step = 0;  // The steps committed so far.
  std::string text;   // One sentence, without the job's name.

  v1::Cause::Kind cause = v1::Cause::KIND_UNSPECIFIED;  // Of kAborted.
  std::vector<std::pair<std::string, double>> metrics;  // Of kCommitted.
  // Of kHealed: who served it, and the data address of its rank 0.
  std::string donor;
  std::string address;
  // Of kHealed: until the replica said that it had the state. Of kLeading: since the last sign of
  // life from the leader before.
  Duration elapsed{};
};

struct Send {
  std::vector<SessionId> to;
  v1::LighthouseMessage message;
};

// To be carried out in this order.
struct Effects {
  std::vector<Send> sends;
  // Sessions that the lighthouse has forgotten. Close each once its messages have been sent.
  std::vector<SessionId> hangups;
  std::vector<StoreRequest> store_requests;
  std::vector<Event> events;
};

struct ReplicaStatus {
  enum class Role : uint8_t { kContributing, kHealing, kWaiting, kStarting, kHeldBack, kGone };

  std::string name;
  Role role = Role::kGone;
  uint64_t step = 0;

  std::string node;  // That of rank 0.
  uint32_t ranks_alive = 0;
  Duration silence{};   // The longest of any of its ranks.
  Duration lateness{};  // How long after a round's first vote its last one comes, smoothed.
  // Received in its latest heal. Ranks count them at their ticks, so this lags the heal's end.
  uint64_t heal_bytes = 0;
  bool draining = false;
  bool blocked = false;  // It asks for a quorum that cannot form.
  bool spare = false;    // It waits because the quorum is full.
  bool dropped = false;  // It was in the job, and has not asked to come back.
  bool left = false;     // It was drained, or its run is over.
};

struct JobStatus {
  JobId id;
  uint64_t epoch = 0;
  uint64_t step = 0;
  bool finished = false;
  std::string waiting_for;                // Empty while an epoch runs.
  std::vector<ReplicaStatus> replicas;    // By name.
  std::map<std::string, double> metrics;  // Those of the last commit.

  bool failed = false;
  uint32_t ranks_per_replica = 0;
  uint32_t min_replicas = 0;
  uint32_t max_replicas = 0;
  uint32_t quorum = 0;  // The members that are still in the latest epoch.
  // One sentence on what the next commit waits for. Empty unless that has taken a second.
  std::string diagnosis;
};

}  // namespace lightship::protocol
