// Trainer processes are killed, frozen and asked to leave.

#include <csignal>
#include <random>
#include <thread>

#include "tests/cases/case.h"
#include "tests/support/proxied_ports.h"
#include "tests/support/training_loop.h"

namespace lightship::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

auto AtStep(int64_t step) { return Field(&Event::step, step); }

using Signals = InBothHealModes;
INSTANTIATE_IN_BOTH_HEAL_MODES(Signals);

TEST_P(Signals, APeerFrozenInAnAllreduceIsDroppedForItsSilenceAndRejoinsWhenThawed) {
  constexpr std::chrono::seconds kTimeout{2};
  Job job(Job::kProcesses, With({.heartbeat_timeout = absl::FromChrono(kTimeout)}));
  StartAll(job, {"a", "b", "c"});
  const int64_t step = job.Hold({"a", "b", "c"});
  job.Give("c", {Point::kInAllreduce, Action::kFreeze});
  job.Resume({"c"});
  Await("c to freeze", [&] { return job.trainer("c").process().frozen(); });
  job.Resume({"a", "b"});

  const Event without = job.AwaitCommit({"a", "b"});
  // The timeout runs from c's last heartbeat, which may have come well before it froze.
  EXPECT_GE(without.time - job.AwaitCue("c").time, kTimeout / 2);
  EXPECT_THAT(job.events("a", Kind::kAborted),
              Contains(AllOf(AtStep(step), Field(&Event::text, HasSubstr("heartbeat_timeout")))));

  job.Signal("c", SIGCONT);
  job.Finish({"a", "b", "c"});
  EXPECT_THAT(job.events("c", Kind::kAborted), Contains(AtStep(step)));
  EXPECT_THAT(job.events("c", Kind::kCommitted), Not(Contains(AtStep(step))));
}

TEST_P(Signals, KillsAtRandomMomentsLeaveOneHistory) {
  const Names all = {"a", "b", "c"};
  Job job(Job::kProcesses, With({}), {.step_time = std::chrono::microseconds(200)});
  StartAll(job, all);
  std::mt19937 random(2);  // NOLINT(cert-msc51-cpp)
  for (int kill = 0; kill < 15; ++kill) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 5000));
    const std::string& victim = all[random() % all.size()];
    job.Kill(victim);
    job.Start({victim});
    job.AwaitCommit(all);
  }
  job.Finish(all);
}

TEST_P(Signals, AReplicaThatLosesOneRankLeavesWholeAndItsRestartRetiresTheOther) {
  Job job(Job::kProcesses, With({.ranks_per_replica = 2}));
  StartAll(job, {"a", "b", "c"});
  job.trainer("a", 1).Kill();
  job.AwaitCommit({"b", "c"});

  Trainer& orphan = job.trainer("a", 0);
  job.Start({"a"});
  EXPECT_EQ(orphan.Wait(), kExitFailed);
  EXPECT_THAT(job.events(Kind::kFailed), ElementsAre(Field(&Event::text, HasSubstr("ABORTED"))));
  job.Finish({"a", "b", "c"});
}

TEST_P(Signals, SigtermToOneRankDrainsItsReplicaWithNoAbortedStep) {
  Job job(Job::kProcesses, With({.ranks_per_replica = 2, .max_replicas = 2}));
  StartAll(job, {"a", "b"});
  job.Start({"spare"});
  lighthouse_.AwaitRole("spare", Role::kWaiting);
  const int64_t step = job.Hold({"a", "b"});
  job.trainer("a", 1).process().Signal(SIGTERM);
  job.Resume({"a", "b"});
  EXPECT_EQ(job.Wait("a"), kExitDrained);
  EXPECT_GT(job.AwaitEvent("a", Kind::kLeft).step, step) << "it completes the step it is in";
  job.Finish({"b", "spare"});
  EXPECT_THAT(job.events(Kind::kAborted), IsEmpty());
  EXPECT_THAT(lighthouse_.events(LighthouseKind::kAborted), IsEmpty());
}

class DeathInAHeal : public InBothHealModes {
 protected:
  static constexpr size_t kStateBytes = 4 << 20;

  // Leaves c with a part of the state, and returns a donor.
  std::string StallHalfWay() {
    job_.options.address = proxied_ports_.address();
    StartAll(job_, {"a", "b"});
    for (const char* holder : {"a", "b"}) {
      proxied_ports_.proxy(holder).StallAfter(TcpProxy::Direction::kFromTarget, kStateBytes / 16);
    }
    job_.Start({"c"});
    const auto stalled = [&](const char* holder) { return proxied_ports_.proxy(holder).stalled(); };
    Await("the heal to stall", [&] { return stalled("a") || stalled("b"); });
    EXPECT_THAT(job_.events("c", Kind::kBegan), IsEmpty());
    return stalled("a") ? "a" : "b";
  }

  ProxiedPorts proxied_ports_{lighthouse_.address()};
  Job job_{Job::kProcesses, With({}), {.counters = kStateBytes / sizeof(int64_t)}};
};
INSTANTIATE_IN_BOTH_HEAL_MODES(DeathInAHeal);

TEST_P(DeathInAHeal, OfTheDonorHasAnotherHolderServe) {
  const std::string donor = StallHalfWay();
  const std::string other = donor == "a" ? "b" : "a";
  proxied_ports_.proxy(other).Restore();
  job_.Kill(donor);
  job_.Finish({other, "c"});
}

TEST_P(DeathInAHeal, OfTheJoinerLetsTheHoldersGoOn) {
  StallHalfWay();
  job_.Kill("c");
  job_.AwaitCommit({"a", "b"});
  for (const char* holder : {"a", "b"}) proxied_ports_.proxy(holder).Restore();
  job_.Start({"c"});
  job_.Finish({"a", "b", "c"});
}

// The parameter is the victim, since the ranks of a lane differ in which connects to which.
class DeathBeforeConnecting : public ::testing::TestWithParam<std::string> {
 protected:
  // A veto makes a new epoch with no heal. All are left paused with its quorum, and no connection.
  DeathBeforeConnecting() {
    StartAll(job_, all_);
    job_.Hold(all_);
    job_.Give("a", {Point::kStarted, Action::kVeto});
    for (const std::string& name : all_) {
      job_.Give(name, {Point::kBeforeVote, Action::kNothing});
      job_.Give(name, {Point::kStarted, Action::kPause});
    }
    job_.Resume(all_);
    for (const char* name : {"a", "a", "a", "b", "b", "c", "c"}) job_.AwaitCue(name);
    std::erase(survivors_, GetParam());
  }

  void ExpectTheSurvivorsToGoOn() {
    job_.Finish(survivors_);
    for (const std::string& name : survivors_) {
      EXPECT_THAT(job_.events(name, Kind::kAborted), SizeIs(2)) << "the veto and the death";
    }
  }

  const Names all_ = {"a", "b", "c"};
  Names survivors_ = all_;
  LocalLighthouse lighthouse_;
  Job job_{Job::kProcesses, Patient(lighthouse_.address())};
};
INSTANTIATE_TEST_SUITE_P(, DeathBeforeConnecting, ::testing::Values("a", "c"),
                         [](const auto& victim) { return victim.param; });

TEST_P(DeathBeforeConnecting, AndBeforeItsPeersTry) {
  job_.Kill(GetParam());
  job_.Resume(survivors_);
  ExpectTheSurvivorsToGoOn();
}

TEST_P(DeathBeforeConnecting, WhileItsPeersWaitForIt) {
  for (const std::string& name : survivors_) job_.Give(name, {Point::kInAllreduce});
  job_.Resume(survivors_);
  for (const std::string& name : survivors_) job_.AwaitCue(name);
  job_.Kill(GetParam());
  ExpectTheSurvivorsToGoOn();
}

TEST(WaitingForAQuorum, AReplicaThatIsKilledIsNoLongerCounted) {
  LocalLighthouse lighthouse;
  Job job(Job::kProcesses, Patient(lighthouse.address(), {.min_replicas = 3}));
  job.Start({"a", "b"});
  lighthouse.AwaitRole("a", Role::kWaiting);
  lighthouse.AwaitRole("b", Role::kWaiting);
  job.Kill("b");
  lighthouse.AwaitRole("b", Role::kGone);
  job.Start({"c"});
  lighthouse.AwaitRole("c", Role::kWaiting);
  EXPECT_THAT(lighthouse.status().waiting_for, HasSubstr("min_replicas"));
  EXPECT_THAT(lighthouse.events(LighthouseKind::kFormed), IsEmpty());

  job.Start({"d"});
  job.Finish({"a", "c", "d"});
  EXPECT_THAT(lighthouse.events(LighthouseKind::kAborted), IsEmpty());
}

TEST(WaitingForAQuorum, AReplicaLeavesOnSigterm) {
  LocalLighthouse lighthouse;
  Job job(Job::kProcesses, Patient(lighthouse.address(), {.min_replicas = 2}));
  job.Start({"a"});
  lighthouse.AwaitRole("a", Role::kWaiting);
  job.Signal("a", SIGTERM);
  EXPECT_EQ(job.Wait("a"), kExitDrained);
}

TEST(Sigterm, KillsATrainerThatHasTurnedDrainingOff) {
  LocalLighthouse lighthouse;
  Job job(Job::kProcesses, Patient(lighthouse.address(), {.drain_on_sigterm = false}));
  StartAll(job, {"a", "b"});
  job.Signal("b", SIGTERM);
  EXPECT_EQ(job.Wait("b"), -SIGTERM);
  job.Finish({"a"});
}

}  // namespace
}  // namespace lightship::test
