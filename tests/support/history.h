#pragma once

#include <string>
#include <vector>

#include "tests/support/event.h"
#include "tests/support/model.h"

namespace lightship::test {

// The exceptions to the promises that a test's faults justify.
struct Allowances {
  // How many times training may go back to an older state, or start again.
  int rollbacks = 0;
  // A rank that was dropped during a failover may hear false for a committed step.
  bool failover = false;
};

// Checks the promises against what the trainers saw, with no help from the lighthouse:
//
//   - each attempt has one verdict, one primary and the contributors that its ranks were told of;
//   - a lane has the same bits before and after each commit, and no state is torn;
//   - the commits form one chain, in which no batch is used twice or passed over;
//   - the weights are those of a single process that trains on the same batches.
//
// Returns the first few faults, as sentences.
std::vector<std::string> CheckHistory(const std::vector<Event>& events, const Model& model,
                                      const Allowances& allowances);

}  // namespace lightship::test
