#include "tests/deploy/handover.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "lib/base/text.h"

namespace lightship::test {

void ExpectHandover(Job& job, const Names& members, ChildProcess& leader, int signal,
                    Duration lease) {
  job.AwaitCommit(members);
  Time latest = Clock::now();
  leader.Signal(signal);
  EXPECT_EQ(leader.Wait(), signal == SIGTERM ? 0 : -signal);
  job.AwaitCommit(members);
  // A leader that has handed over stays a while to redirect, so its exit says nothing of the pause.
  Duration pause{};
  for (const Event& commit : job.events(members.front(), Event::Kind::kCommitted)) {
    pause = std::max(pause, commit.time - latest);
    latest = std::max(latest, commit.time);
  }
  std::cout << "training paused for " << base::FormatDuration(pause) << " after signal " << signal
            << "\n";
  // Even a lease of 2 s is renewed twice a second, so no standby could have waited one out.
  constexpr Duration kAtOnce = std::chrono::milliseconds(1500);
  EXPECT_LT(pause, signal == SIGTERM ? kAtOnce : lease + std::chrono::seconds(3));

  for (const std::string& member : members) {
    const std::vector<Event> commits = job.events(member, Event::Kind::kCommitted);
    for (size_t i = 1; i < commits.size(); ++i) {
      ASSERT_EQ(commits[i].step, commits[i - 1].step + 1) << member;
    }
  }
}

}  // namespace lightship::test
