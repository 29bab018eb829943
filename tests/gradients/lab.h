#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <utility>

#include "lightship/lightship.h"
#include "tests/gradients/learner.h"
#include "tests/support/lighthouses.h"
#include "tests/support/status_matchers.h"
#include "tests/support/team.h"
#include "tests/support/wait.h"

namespace lightship::test {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A Team with a lighthouse of its own. A rank dies by closing its Manager.
struct Lab {
  explicit Lab(int replicas, Options options = {})
      : team(replicas, Patient(lighthouse.address(), std::move(options))) {}

  void Run(const std::function<void(Manager& manager, int replica)>& body) { team.Run(body); }

  // Waits until replica a has committed this many steps, so that another can join late.
  void AwaitStep(int64_t step) {
    Await("replica a to reach a step", [&] { return team.at(0).step() >= step; });
  }

  LocalLighthouse lighthouse;
  Team team;
};

// Commits empty steps until it is in one with this many contributors. A first quorum may leave out
// those beyond min_replicas.
inline void Assemble(Manager& manager, int replicas) {
  for (Begin(manager); manager.num_participants() < replicas; Begin(manager)) {
    Require(manager.ShouldCommit());
  }
}

}  // namespace lightship::test
