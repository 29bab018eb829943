#pragma once

#include "tests/support/child_process.h"
#include "tests/support/job.h"

namespace lightship::test {

// Ends the leader with `signal` while `members` train. They must all commit again within 5 s, with
// no step lost or repeated, and after SIGTERM no lease may have been waited out.
void ExpectHandover(Job& job, const Names& members, ChildProcess& leader, int signal);

}  // namespace lightship::test
