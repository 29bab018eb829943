// Data connections break while every heartbeat is fine.

#include <algorithm>
#include <map>

#include "tests/cases/case.h"
#include "tests/support/proxied_ports.h"

namespace lightship::test {
namespace {

using Direction = TcpProxy::Direction;
using ::testing::ElementsAre;

class BrokenLink : public ::testing::Test {
 protected:
  // One direction of the connections to one rank.
  using Route = std::pair<TcpProxy*, Direction>;

  BrokenLink() { StartAll(job_, all_); }

  // Resumes the paused replicas, and waits until they have paused at the start of the next step.
  void RunOneStep() {
    for (const std::string& name : all_) job_.Give(name, {Point::kBeforeVote, Action::kNothing});
    for (const std::string& name : all_) job_.Give(name, {Point::kStarted, Action::kPause});
    job_.Resume(all_);
    for (const std::string& name : all_) {
      job_.AwaitCue(name);
      job_.AwaitCue(name);
    }
  }

  std::map<Route, std::vector<uint64_t>> Traffic() {
    std::map<Route, std::vector<uint64_t>> traffic;
    for (const std::string& name : all_) {
      for (const Direction direction : {Direction::kToTarget, Direction::kFromTarget}) {
        traffic[{&proxied_ports_.proxy(name), direction}] =
            proxied_ports_.proxy(name).passed(direction);
      }
    }
    return traffic;
  }

  // Runs a step, and returns the route with its busiest connection, and that one's bytes.
  std::pair<Route, uint64_t> MeasureOneStep() {
    const auto before = Traffic();
    RunOneStep();
    std::pair<Route, uint64_t> busiest = {};
    for (const auto& [route, counts] : Traffic()) {
      for (size_t i = 0; i < counts.size(); ++i) {
        const uint64_t bytes = counts[i] - before.at(route).at(i);
        if (bytes > busiest.second) busiest = {route, bytes};
      }
    }
    return busiest;
  }

  // The allreduces of this step that have succeeded, or failed.
  int Reductions(int64_t step, bool succeeded) {
    return static_cast<int>(std::ranges::count_if(job_.events(Kind::kReduced), [&](const Event& e) {
      return e.step == step && e.text.empty() == succeeded;
    }));
  }

  void ExpectOneAbortAndTheSameMembers(int64_t step) {
    const size_t heals = lighthouse_.events(LighthouseKind::kHealed).size();
    job_.Finish(all_);
    for (const std::string& name : all_) {
      EXPECT_THAT(
          job_.events(name, Kind::kAborted),
          ElementsAre(AllOf(Field(&Event::step, step), Field(&Event::text, HasSubstr("link")))));
    }
    EXPECT_THAT(job_.events(Kind::kCommitted), Each(Field(&Event::participants, 3)));
    EXPECT_THAT(lighthouse_.events(LighthouseKind::kAborted), SizeIs(1));
    EXPECT_THAT(lighthouse_.events(LighthouseKind::kLost), IsEmpty());
    EXPECT_THAT(lighthouse_.events(LighthouseKind::kHealed), SizeIs(heals));
  }

  const Names all_ = {"a", "b", "c"};
  LocalLighthouse lighthouse_;
  ProxiedPorts proxied_ports_{lighthouse_.address()};
  Job job_{Job::kThreads,
           Patient(proxied_ports_.address(), {.min_replicas = 3}),
           {.shard_size = 1 << 16}};
};

TEST_F(BrokenLink, TheLastByteOfAnAllreduceReachesOnlySomeRanksAndAllGetOneVerdict) {
  const int64_t step = job_.Hold(all_) + 1;
  const auto [route, bytes] = MeasureOneStep();
  const auto [proxy, direction] = route;
  proxy->StallAfter(direction, bytes - 1);
  job_.Resume(all_);
  Await("some ranks to have the whole result",
        [&, proxy = proxy] { return proxy->stalled() && Reductions(step, true) > 0; });

  proxy->Reset();
  proxy->Restore();
  ExpectOneAbortAndTheSameMembers(step);
  EXPECT_GT(Reductions(step, false), 0);
}

TEST_F(BrokenLink, AResetInsideAnAllreduceCostsOneAbort) {
  const int64_t step = job_.Hold(all_) + 1;
  const auto [route, bytes] = MeasureOneStep();
  const auto [proxy, direction] = route;
  proxy->StallAfter(direction, bytes / 3);
  job_.Resume(all_);
  Await("the allreduce to stall", [proxy = proxy] { return proxy->stalled(); });
  proxy->Reset();
  proxy->Restore();
  ExpectOneAbortAndTheSameMembers(step);
}

TEST_F(BrokenLink, AResetOfEveryIdleConnectionCostsOneAbort) {
  const int64_t step = job_.Hold(all_);
  int reset = 0;
  for (const std::string& name : all_) reset += proxied_ports_.proxy(name).Reset();
  EXPECT_GE(reset, 2);
  job_.Resume(all_);
  ExpectOneAbortAndTheSameMembers(step);
}

}  // namespace
}  // namespace lightship::test
