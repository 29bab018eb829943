#pragma once

#include "tests/simulator/cluster.h"

// Runs in which a healthy quorum with the state exists throughout. So none of its replicas may
// exit or be healed, the job may neither fail nor roll back, and the cost has a bound.
namespace lightship::sim {

inline constexpr int kHealthyReplicas = 3;

// A fourth replica is bad for good, and is restarted whenever it exits. Over any 20
// straggler_timeouts after it is first found out, the others must commit 90% of their steps.
void RunWithBadReplica(Cluster& cluster, JobSpec spec);

// The lighthouses, the store or the network between the replicas go away, one at a time and for up
// to a minute. The job must commit again soon after each has come back.
void RunThroughOutages(Cluster& cluster, JobSpec spec);

}  // namespace lightship::sim
