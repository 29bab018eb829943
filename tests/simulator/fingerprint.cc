#include "tests/simulator/fingerprint.h"

#include <xxhash.h>

namespace lightship::sim {

void Fingerprint::AddText(absl::string_view text) {
  value_ = XXH3_64bits_withSeed(text.data(), text.size(), value_);
}

void Fingerprint::AddEvent(const protocol::Event& event) {
  Add(static_cast<int>(event.kind), event.job.job, event.job.run_id, event.replica, event.epoch,
      event.step, event.text, static_cast<int>(event.cause), event.donor, event.address,
      event.elapsed.count());
  for (const auto& [name, value] : event.metrics) Add(name, value);
}

void Fingerprint::AddStatus(const protocol::JobStatus& status) {
  Add(status.id.job, status.epoch, status.step, status.finished, status.waiting_for, status.failed,
      status.ranks_per_replica, status.min_replicas, status.max_replicas, status.quorum,
      status.diagnosis);
  for (const auto& [name, value] : status.metrics) Add(name, value);
  for (const protocol::ReplicaStatus& replica : status.replicas) {
    Add(replica.name, static_cast<int>(replica.role), replica.step, replica.node,
        replica.ranks_alive, replica.silence.count(), replica.lateness.count(), replica.heal_bytes,
        replica.draining, replica.blocked, replica.spare, replica.dropped, replica.left);
  }
}

}  // namespace lightship::sim
