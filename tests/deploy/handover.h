#pragma once

#include "tests/support/child_process.h"
#include "tests/support/job.h"

namespace lightship::test {

// Ends the leader with `signal` while `members` train. They must all commit again within 3 s after
// its `lease`, with no step lost or repeated, and after SIGTERM within 1.5 s.
void ExpectHandover(Job& job, const Names& members, ChildProcess& leader, int signal,
                    Duration lease);

}  // namespace lightship::test
