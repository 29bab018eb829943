#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/base/clock.h"
#include "lightship/v1/quorum.pb.h"

// What the lighthouse reports to logs, metrics and the dashboard. No decision depends on any of it.
namespace lightship::protocol {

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
    kInherited,  // This leader has taken over an unfinished job. It has no text.
    kSlow,       // A replica has become much slower than the rest, or has recovered.
    kCordon,     // A node was cordoned or uncordoned.
    kRecalled,   // An earlier event has been found in a job's record. It has only `encoded`.
  };

  Kind kind = Kind::kLeading;
  JobId job;            // Empty if the event is about the lighthouse itself.
  std::string replica;  // Empty unless the event is about one replica.
  uint64_t epoch = 0;
  uint64_t step = 0;  // The steps committed so far.
  std::string text;   // One sentence, without the job's name.

  // For kAborted, why the step was aborted.
  v1::Cause::Kind cause = v1::Cause::KIND_UNSPECIFIED;
  // For kCommitted, the metrics that the ranks recorded in the step.
  std::vector<std::pair<std::string, double>> metrics;
  // For kHealed, the replica that served the state, and the data address of its rank 0.
  std::string donor;
  std::string address;
  // For kHealed, how long the heal took. For kLeading, the time since the previous leader's last
  // sign of life.
  Duration elapsed{};
  // The rest are for kHealed. These are all the replicas that it could fetch from.
  std::vector<std::string> donors;
  uint64_t bytes = 0;        // What it received, as far as its ranks have reported.
  uint64_t total_bytes = 0;  // The size of its state, or 0 if its ranks have not said.
  bool rolled = false;       // It was a rolling member first.
  bool as_spare = false;     // The quorum is full, so it becomes a hot spare.

  uint64_t key = 0;     // As in v1::Event.
  std::string encoded;  // For kRecalled, the earlier event as a v1::Event.
};

// How far a heal has come. Bytes are summed over the replica's ranks.
struct HealStatus {
  double share_done() const {
    return total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 0;
  }

  uint64_t bytes = 0;  // Received, which may be more than the total if some came twice.
  uint64_t done = 0;   // Received or found equal.
  uint64_t total = 0;  // 0 until every rank has given its own.
  Duration elapsed{};  // 0 if the heal began under another leader.
  // These two follow the latest seconds.
  double bytes_per_second = 0;
  std::optional<Duration> left;
};

struct ReplicaStatus {
  enum class Role : uint8_t {
    kContributing,
    kHealing,
    kWaiting,
    kStarting,
    kHeldBack,
    kGone,
    kHotSpare,
  };

  std::string name;
  Role role = Role::kGone;
  uint64_t step = 0;

  std::string node;  // The node of its rank 0.
  uint32_t ranks_alive = 0;
  Duration silence{};   // The longest that any of its ranks has been silent.
  Duration lateness{};  // How long after a round's first vote its last one comes, smoothed.
  // The bytes received in its latest heal. Ranks count them at their ticks, so this lags a little.
  uint64_t heal_bytes = 0;
  uint32_t batches = 0;   // Its share of each step.
  Duration batch_time{};  // Its time to compute one, or 0 if that is not known.
  double slowdown = 0;    // If it is slow, that time over the typical replica's. Otherwise 0.
  bool draining = false;
  bool blocked = false;   // It asks for a quorum that cannot form.
  bool spare = false;     // It waits because the quorum is full.
  bool dropped = false;   // It was in the job, and has not asked to come back.
  bool left = false;      // It was drained, or its run is over.
  bool untested = false;  // It asks to join, and only the test of its links keeps it out.
  // It is healing, and follows the job meanwhile. Nobody waits for its state.
  bool rolling = false;
  std::optional<HealStatus> heal;  // Set while it is healing and lacks the state.
  bool cordoned = false;           // One of its ranks is on a cordoned node.
};

struct JobStatus {
  JobId id;
  uint64_t epoch = 0;
  uint64_t step = 0;
  bool finished = false;
  std::string waiting_for;                // Empty while an epoch runs.
  std::vector<ReplicaStatus> replicas;    // Sorted by name.
  std::map<std::string, double> metrics;  // The metrics of the last commit.

  bool loaded = true;  // False if its record cannot be had. Only the diagnosis is known then.
  bool failed = false;
  uint32_t ranks_per_replica = 0;
  uint32_t min_replicas = 0;
  uint32_t max_replicas = 0;
  uint32_t quorum = 0;  // The members still in the latest epoch, but for hot spares and rolling.
  Duration wait_for_slow{};  // How long the others wait for the slow replicas in each step.
  // One sentence on what the next commit waits for. Empty unless that has taken a second.
  std::string diagnosis;
};

}  // namespace lightship::protocol
