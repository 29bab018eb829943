// The rules of agents and of the lighthouse's meetings together, with no process or clock.

#include <sysexits.h>

#include <csignal>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "lib/protocol/lighthouse/meetings.h"
#include "server/launcher/agent_supervisor.h"
#include "tests/support/status_matchers.h"

namespace lightship::launcher {
namespace {

using namespace std::chrono_literals;
using Said = protocol::AgentReport::Kind;
using testing::HasSubstr;

// Agents that each have one rank of one replica, and their lighthouse.
class Nodes {
 public:
  struct Node {
    std::unique_ptr<AgentSupervisor> agent;
    bool running = false;
    bool cut_off = false;
    bool cordoned = false;
    bool terminated = false;  // Its rank has had SIGTERM.
    int starts = 0;
    std::string notes;
  };

  explicit Nodes(int nodes_per_replica) : nodes_per_replica_(nodes_per_replica) {}

  // An empty name leaves the grouping to the lighthouse.
  Node& Add(const std::string& replica = "", std::optional<uint32_t> place = std::nullopt) {
    const std::string name = replica.empty() ? absl::StrCat("n", all.size()) : replica;
    all.push_back({std::make_unique<AgentSupervisor>(
        RunOptions{.stop_grace = 10min},
        NodePlacement{.job = "job",
                      .run_id = run_id,
                      .nodes = nodes_per_replica_,
                      .ranks_per_replica = nodes_per_replica_,
                      .replicas = {name},
                      .named = !replica.empty(),
                      .place = place},
        [this] { return random_(); }, now)});
    return all.back();
  }

  void Advance(Duration by) {
    for (const Time end = now + by; now < end;) {
      now += 250ms;
      for (Node& node : all) Turn(node);
    }
  }

  void Say(Node& node, Said kind, uint64_t step = 0) {
    node.agent->OnReport(0, {"", kind, step}, now);
  }

  void End(Node& node, Exit exit) {
    node.agent->OnExit(0, 0, exit, now);
    node.agent->OnGone(0, now);
    node.running = false;
    Turn(node);
  }

  void FailOver() { meetings = {}; }

  static bool Together(const Node& a, const Node& b) {
    return a.running && b.running && a.agent->meeting(0).id() == b.agent->meeting(0).id();
  }

  std::deque<Node> all;
  protocol::Meetings meetings;
  std::string run_id = "run";
  bool finished = false;
  bool ranks_obey = true;  // They die of SIGTERM at once.
  Time now;

 private:
  void Turn(Node& node) {
    if (!node.agent) return;
    node.agent->Tick(now);
    if (std::optional<v1::MeetRequest> request = node.agent->Request(0, now)) {
      request->mutable_offer()->set_host("host");
      EXPECT_TRUE(protocol::Meetings::Validate(*request).ok());
      const auto answer = node.cut_off ? absl::UnavailableError("cut")
                                       : meetings.Meet(*request, {finished, node.cordoned}, now);
      EXPECT_FALSE(absl::IsInvalidArgument(answer.status())) << answer.status();
      node.agent->OnAnswer(0, *request, answer, now);
    }
    const Decisions decisions = node.agent->TakeDecisions();
    for (const std::string& note : decisions.notes) absl::StrAppend(&node.notes, note, "\n");
    for (const Action& action : decisions.actions) {
      const bool start = action.kind == Action::Kind::kStart;
      node.terminated = !start;
      if (start) {
        EXPECT_FALSE(std::exchange(node.running, true));
        ++node.starts;
      } else if (node.running && ranks_obey) {
        End(node, {.signal = SIGTERM});
      }
    }
  }

  const int nodes_per_replica_;
  std::mt19937_64 random_{1};
};

int ExitCode(const Nodes::Node& node) {
  return node.agent->done() ? node.agent->result().exit_code : -1;
}

TEST(Agent, ADrainIsNoFinishWhateverTheExitCode) {
  for (const Exit exit : {Exit{}, Exit{.code = 1}, Exit{.code = 75}, Exit{.signal = SIGABRT}}) {
    Nodes nodes(1);
    Nodes::Node& node = nodes.Add();
    nodes.Advance(1s);
    nodes.Say(node, Said::kDrained);
    nodes.End(node, exit);
    nodes.Advance(1min);
    EXPECT_EQ(ExitCode(node), 75) << exit.ToString();
    EXPECT_EQ(node.starts, 1);
  }
}

TEST(Agent, RestartsARankThatDrainedBecauseItsGpuHung) {
  Nodes nodes(1);
  Nodes::Node& node = nodes.Add();
  nodes.Advance(1s);
  nodes.Say(node, Said::kDrained);
  nodes.End(node, {.code = EX_SOFTWARE});
  nodes.Advance(1s);
  EXPECT_EQ(node.starts, 2);
}

TEST(Agent, AfterSigtermOnlyARankThatSaysSoHasFinished) {
  for (const bool says_so : {false, true}) {
    Nodes nodes(1);
    nodes.ranks_obey = false;
    Nodes::Node& node = nodes.Add();
    nodes.Advance(1s);
    node.agent->Drain(nodes.now);
    nodes.Advance(9min);  // A long save.
    ASSERT_TRUE(node.terminated);
    if (says_so) nodes.Say(node, Said::kFinished);
    nodes.End(node, {});
    EXPECT_EQ(ExitCode(node), says_so ? 0 : 75);
  }
}

TEST(Agent, ACommandThatEndsBadlyAfterAFinishHasNotSucceeded) {
  for (const auto& [exit, stopping, code] : {std::tuple{Exit{.code = 1}, false, kFailedAtEndCode},
                                             {Exit{.signal = SIGKILL}, false, 1},
                                             {Exit{.code = 75}, false, 75},
                                             {Exit{.signal = SIGTERM}, true, 75}}) {
    Nodes nodes(1);
    nodes.ranks_obey = false;
    Nodes::Node& node = nodes.Add();
    nodes.Advance(1s);
    nodes.Say(node, Said::kFinished);
    if (stopping) node.agent->Drain(nodes.now);
    nodes.End(node, exit);
    EXPECT_EQ(ExitCode(node), code) << exit.ToString();
  }
}

TEST(Agent, ADrainOfTheCommandsNextJobIsADrain) {
  Nodes nodes(1);
  Nodes::Node& node = nodes.Add();
  nodes.Advance(1s);
  nodes.Say(node, Said::kFinished);
  nodes.Say(node, Said::kDrained);
  nodes.End(node, {});
  EXPECT_EQ(ExitCode(node), 75);
}

TEST(Agent, AFailedLastSaveIsMadeGoodOnlyByARestartThatHasTheFinalState) {
  for (const Said second_end : {Said::kAtEnd, Said::kLate}) {
    Nodes nodes(1);
    Nodes::Node& node = nodes.Add();
    nodes.Advance(1s);
    nodes.Say(node, Said::kAtEnd);
    nodes.End(node, {.code = 1});
    nodes.Advance(1s);
    ASSERT_EQ(node.starts, 2);
    nodes.Say(node, second_end);
    nodes.Say(node, Said::kFinished);
    nodes.End(node, {});
    EXPECT_EQ(ExitCode(node), second_end == Said::kAtEnd ? 0 : kFailedAtEndCode);
  }
}

TEST(Agent, EndsATrainerThatHangsOnlyOnceTheJobHasFinished) {
  for (const int each : {1, 2}) {
    Nodes nodes(each);
    for (int i = 0; i < each; ++i) nodes.Add("hung");
    for (int i = 0; i < each; ++i) nodes.Add("saving");
    nodes.Advance(1h);
    for (Nodes::Node& node : nodes.all) nodes.Say(node, Said::kAtEnd);
    for (int i = 0; i < each; ++i) nodes.Say(nodes.all[i], Said::kCommitted, 7);
    nodes.finished = true;
    nodes.Advance(9min);
    EXPECT_EQ(nodes.all.front().starts, 1);
    EXPECT_FALSE(nodes.all.front().terminated);
    nodes.Advance(2min);
    for (int i = 0; i < each; ++i) EXPECT_EQ(ExitCode(nodes.all[i]), 0);
    EXPECT_FALSE(nodes.all.back().terminated);
  }
}

TEST(Agent, OnlyANewStepResetsTheBudget) {
  Nodes nodes(1);
  Nodes::Node& node = nodes.Add();
  const auto crash_after = [&](uint64_t step) {
    nodes.Advance(11s);
    nodes.Say(node, Said::kCommitted, step);
    nodes.End(node, {.code = 1});
  };
  for (int step = 1; step <= 3 * kAgentRestarts; ++step) crash_after(step);
  for (int i = 1; i < kAgentRestarts; ++i) crash_after(5);
  EXPECT_EQ(ExitCode(node), -1);
  crash_after(5);
  EXPECT_EQ(ExitCode(node), 1);
  EXPECT_THAT(std::string(node.agent->result().status.message()), HasSubstr("--max-restarts"));
}

TEST(Agent, OneReplicasEndLeavesTheOthersOnItsNodeRunning) {
  AgentSupervisor agent({.max_restarts = 0}, {.replicas = {"a", "b"}}, [] { return 1; }, {});
  agent.Tick({});
  agent.OnExit(0, 0, {.code = 1}, {});
  agent.OnGone(0, {});
  for (const Action& action : agent.TakeDecisions().actions) {
    EXPECT_TRUE(action.kind == Action::Kind::kStart || action.replica == 0);
  }
  EXPECT_FALSE(agent.done());
  agent.OnExit(1, 0, {}, {});
  agent.OnGone(1, {});
  ASSERT_TRUE(agent.done());
  EXPECT_EQ(agent.result().exit_code, 0);
}

// A replica "r" that runs on two nodes.
class Spanning : public testing::Test {
 protected:
  Spanning() {
    nodes_.Advance(1s);
    EXPECT_TRUE(Nodes::Together(first_, second_));
  }

  Nodes nodes_{2};
  Nodes::Node& second_ = nodes_.Add("r", 1);
  Nodes::Node& first_ = nodes_.Add("r", 0);
};

TEST_F(Spanning, AFailureOnOneNodeRestartsBoth) {
  EXPECT_EQ(second_.agent->meeting(0).place(), 1);
  nodes_.End(second_, {.code = 1});
  nodes_.Advance(2s);
  EXPECT_TRUE(Nodes::Together(first_, second_));
  EXPECT_EQ(first_.starts, 2);
  EXPECT_EQ(second_.starts, 2);
}

TEST_F(Spanning, ASuccessorTakesTheLostNodesPlaceAtOnce) {
  first_.agent.reset();
  Nodes::Node& successor = nodes_.Add("r", 0);
  nodes_.Advance(2s);
  EXPECT_TRUE(Nodes::Together(successor, second_));
}

TEST_F(Spanning, AnAgentThatRunsOnBesideItsSuccessorGivesUp) {
  const Nodes::Node& successor = nodes_.Add("r", 0);
  nodes_.Advance(1min);
  EXPECT_EQ(ExitCode(first_), 1);
  EXPECT_TRUE(Nodes::Together(successor, second_));
  EXPECT_EQ(successor.starts, 1);
}

TEST_F(Spanning, NoOutageOrFailoverRestartsRanks) {
  first_.cut_off = second_.cut_off = true;
  nodes_.Advance(20min);
  nodes_.FailOver();
  first_.cut_off = false;
  nodes_.Advance(1min);
  second_.cut_off = false;
  nodes_.Advance(1min);
  EXPECT_TRUE(Nodes::Together(first_, second_));
  EXPECT_EQ(first_.starts + second_.starts, 2);
}

TEST_F(Spanning, ADrainOfTheReplicaEndsBothAgentsOnceBothHaveSaved) {
  nodes_.Say(first_, Said::kDrained);
  nodes_.Say(second_, Said::kDrained);
  nodes_.End(second_, {});
  nodes_.Advance(5min);
  EXPECT_FALSE(first_.terminated);
  nodes_.End(first_, {});
  nodes_.Advance(1s);
  EXPECT_EQ(ExitCode(first_), 75);
  EXPECT_EQ(ExitCode(second_), 75);
}

TEST_F(Spanning, ADrainOfOneNodeLetsTheOtherSaveAndStay) {
  nodes_.ranks_obey = false;
  second_.agent->Drain(nodes_.now);
  nodes_.Say(first_, Said::kDrained);
  nodes_.End(second_, {});
  EXPECT_EQ(ExitCode(second_), 75);
  second_.agent.reset();
  Nodes::Node& successor = nodes_.Add("r", 1);
  nodes_.Advance(1min);
  EXPECT_FALSE(first_.terminated);
  nodes_.End(first_, {});
  nodes_.Advance(2s);
  EXPECT_TRUE(Nodes::Together(first_, successor));
}

TEST_F(Spanning, RanksThatHangOnTheirWayOutAreEndedAfterTheGrace) {
  nodes_.Say(first_, Said::kDrained);
  nodes_.End(second_, {.code = 1});
  nodes_.Advance(9min);
  EXPECT_EQ(first_.starts, 1);
  nodes_.Advance(2min);
  EXPECT_TRUE(Nodes::Together(first_, second_));
}

TEST_F(Spanning, ANodeThatWaitsLeavesWhenTheJobHasFinished) {
  second_.agent.reset();
  nodes_.End(first_, {.code = 1});
  nodes_.Advance(1h);
  EXPECT_THAT(first_.notes, HasSubstr("waiting for 1 more of its 2 nodes"));
  EXPECT_EQ(ExitCode(first_), -1);
  nodes_.finished = true;
  nodes_.Advance(1s);
  EXPECT_EQ(ExitCode(first_), 0);
}

TEST(Meetings, WithoutARunIdAFinishedJobMayBeAnEarlierOne) {
  Nodes nodes(2);
  nodes.run_id = "";
  nodes.finished = true;
  const Nodes::Node& a = nodes.Add();
  const Nodes::Node& b = nodes.Add();
  nodes.Advance(1s);
  EXPECT_TRUE(Nodes::Together(a, b));
}

TEST(Meetings, AWaitWithNoLighthouseIsBounded) {
  Nodes nodes(2);
  Nodes::Node& node = nodes.Add();
  node.cut_off = true;
  nodes.Advance(kAgentLighthouseTimeout + 1s);
  EXPECT_EQ(ExitCode(node), 1);
}

TEST(Meetings, ASpareNodeTakesOnePlaceThatHasGoneSilent) {
  Nodes nodes(2);
  for (int i = 0; i < 5; ++i) nodes.Add();
  nodes.Advance(1min);
  ASSERT_TRUE(Nodes::Together(nodes.all[0], nodes.all[1]));
  ASSERT_TRUE(Nodes::Together(nodes.all[2], nodes.all[3]));
  nodes.all[1].cut_off = nodes.all[3].cut_off = true;
  nodes.Advance(1min);
  EXPECT_TRUE(nodes.all[4].running);
  EXPECT_EQ(nodes.all[0].starts + nodes.all[2].starts, 3);
}

TEST(Meetings, ACordonedNodeIsGroupedWithNobody) {
  Nodes nodes(2);
  for (int i = 0; i < 4; ++i) nodes.Add();
  nodes.all[0].cordoned = true;
  nodes.Advance(1min);
  EXPECT_TRUE(Nodes::Together(nodes.all[1], nodes.all[2]));
  EXPECT_THAT(nodes.all[0].notes, HasSubstr("cordoned"));
  nodes.all[0].cordoned = false;
  nodes.Advance(1s);
  EXPECT_TRUE(Nodes::Together(nodes.all[0], nodes.all[3]));
}

TEST(Meetings, ANodeThatHasFinishedIsNotReplacedWhileTheOtherSaves) {
  Nodes nodes(2);
  for (int i = 0; i < 3; ++i) nodes.Add();
  nodes.Advance(1s);
  nodes.Say(nodes.all[1], Said::kFinished);
  nodes.End(nodes.all[1], {});
  nodes.all[1].agent.reset();
  nodes.Advance(1h);
  EXPECT_EQ(nodes.all[0].starts, 1);
  EXPECT_TRUE(nodes.all[0].running);
}

TEST(Meetings, BoundsWhatOneJobCanMakeItKeep) {
  protocol::Meetings meetings;
  v1::MeetRequest request;
  request.set_job("job");
  request.set_nodes(2);
  request.set_state(v1::MeetRequest::STATE_ENDED);
  for (uint64_t ticket = 1; ticket <= protocol::Meetings::kMostAgentsPerJob; ++ticket) {
    request.set_ticket(ticket);
    ASSERT_TRUE(meetings.Meet(request, {}, {}).ok());
  }
  request.set_run_id("another");
  EXPECT_TRUE(absl::IsInvalidArgument(meetings.Meet(request, {}, {}).status()));
  request.set_ticket(~uint64_t{0});
  EXPECT_TRUE(absl::IsResourceExhausted(meetings.Meet(request, {}, {}).status()));
  EXPECT_TRUE(meetings.Meet(request, {}, Time() + 1h).ok());
  request.set_place(2);
  EXPECT_FALSE(protocol::Meetings::Validate(request).ok());
}

// Whatever has happened, once the faults stop every node runs in one whole replica.
TEST(Meetings, AllNodesEndUpInWholeReplicas) {
  constexpr size_t kNodesEach = 3;
  constexpr size_t kNodes = 9;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Nodes nodes(kNodesEach);
    std::vector<Nodes::Node*> live(kNodes);
    const auto replace = [&](size_t i) {
      if (live[i] != nullptr) live[i]->agent.reset();
      const auto place = static_cast<uint32_t>(i % kNodesEach);
      live[i] = seed % 3 == 0   ? &nodes.Add()
                : seed % 3 == 1 ? &nodes.Add(absl::StrCat(i / kNodesEach))
                                : &nodes.Add(absl::StrCat(i / kNodesEach), place);
    };
    for (size_t i = 0; i < kNodes; ++i) replace(i);
    for (uint64_t step = 1; step < 40; ++step) {
      const size_t i = random() % kNodes;
      const uint64_t fault = random() % 5;
      if (fault == 0 || live[i]->agent->done()) replace(i);
      if (fault == 1 && live[i]->running) nodes.End(*live[i], {.code = 1});
      if (fault == 2) nodes.FailOver();
      if (fault == 3) live[i]->cut_off = !live[i]->cut_off;
      nodes.Advance(250ms * (random() % 2 == 0 ? random() % 4 : random() % 60));
      for (Nodes::Node* node : live) nodes.Say(*node, Said::kCommitted, step);
    }
    for (Nodes::Node* node : live) node->cut_off = false;
    nodes.Advance(seed % 3 == 0 ? protocol::Meetings::kLongestOutage + 1min : 1min);
    std::map<uint64_t, std::set<uint32_t>> places;
    std::set<std::string> names;
    for (const Nodes::Node* node : live) {
      ASSERT_TRUE(node->running) << node->notes;
      places[node->agent->meeting(0).id()].insert(node->agent->meeting(0).place());
      names.insert(node->agent->meeting(0).replica());
    }
    EXPECT_EQ(names.size(), kNodes / kNodesEach);
    for (const auto& [meeting, taken] : places) ASSERT_EQ(taken.size(), kNodesEach);
  }
}

}  // namespace
}  // namespace lightship::launcher
