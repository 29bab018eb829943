#include "tests/deploy/handover.h"

#include <gmock/gmock.h>

#include <csignal>
#include <iostream>

#include "lib/base/text.h"
#include "server/lighthouse/server.h"

namespace lightship::test {

void ExpectHandover(Job& job, const Names& members, ChildProcess& leader, int signal) {
  job.AwaitCommit(members);
  const Time signalled = Clock::now();
  leader.Signal(signal);
  EXPECT_EQ(leader.Wait(), signal == SIGTERM ? 0 : -signal);
  const Duration pause = job.AwaitCommit(members).time - signalled;
  std::cout << "training resumed " << base::FormatDuration(pause) << " after signal " << signal
            << "\n";
  // A lease is renewed every quarter of its length, so no standby could have waited one out.
  const Duration at_once = server::LighthouseOptions().lease * 3 / 4;
  EXPECT_LT(pause, signal == SIGTERM ? at_once : std::chrono::seconds(5));

  for (const std::string& member : members) {
    const std::vector<Event> commits = job.events(member, Event::Kind::kCommitted);
    for (size_t i = 1; i < commits.size(); ++i) {
      ASSERT_EQ(commits[i].step, commits[i - 1].step + 1) << member;
    }
  }
}

}  // namespace lightship::test
