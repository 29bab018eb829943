#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/job_view.h"

// Finding the ranks that wait for something that will not come. These functions change nothing.
namespace lightship::protocol {

// What the job should do about them.
struct Findings {
  struct Straggler {
    const Replica* replica = nullptr;  // A member, which is to be counted as lost.
    std::string why;
  };

  std::vector<Send> cancels;
  std::vector<Straggler> stragglers;
  std::optional<EpochEnd> end;  // Set only while an epoch is running.
};

// Looks for collectives inside a replica that can no longer complete.
Findings CheckReplicaGroups(const JobView& job);

// Looks for collectives across replicas that can no longer complete.
Findings CheckLanes(const JobView& job);

// Looks for the members that have kept a holder waiting for straggler_timeout.
Findings CheckStragglers(const JobView& job);

}  // namespace lightship::protocol
