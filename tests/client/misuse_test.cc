// Mistakes get a clear status, and neither crash, hang nor harm the rest of the job.

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <random>
#include <stdexcept>
#include <vector>

#include "tests/client/fixture.h"
#include "tests/support/heal_modes.h"
#include "tests/support/loopback.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

using Misuse = WithLighthouse;
using Role = LocalLighthouse::Role;

TEST_F(Misuse, CallsOutOfOrderAreRefusedAndChangeNothing) {
  const auto manager = Connect();
  const std::string saved = manager->SaveProgress();
  EXPECT_THAT(manager->ShouldCommit(), Fails(StatusCode::kFailedPrecondition, "StartStep"));
  Begin(*manager);
  EXPECT_THAT(manager->StartStep(), Fails(StatusCode::kFailedPrecondition, "ShouldCommit"));
  EXPECT_THAT(manager->Finish(), Fails(StatusCode::kFailedPrecondition, "ShouldCommit"));
  EXPECT_THAT(manager->RestoreProgress(saved), Fails(StatusCode::kFailedPrecondition, "StartStep"));
  Commit(*manager);
  EXPECT_THAT(manager->ShouldCommit(), Fails(StatusCode::kFailedPrecondition, "StartStep"));
  manager->RestoreProgress(saved).IgnoreError();
  manager->ReportError("between steps");
  EXPECT_EQ(manager->last_error(), "between steps");
  RunSteps(*manager, 1);
  EXPECT_EQ(manager->step(), 2);
}

TEST_F(Misuse, ASecondTrainingThreadIsRefused) {
  const auto manager = Connect({.replica = "a", .min_replicas = 2});
  auto blocked = std::async(std::launch::async, [&] { return manager->StartStep(); });
  lighthouse_.AwaitRole("a", Role::kWaiting);
  EXPECT_THAT(manager->StartStep(), Fails(StatusCode::kFailedPrecondition, ""));
  EXPECT_THAT(manager->ShouldCommit(), Fails(StatusCode::kFailedPrecondition, ""));
  manager->Close();
}

TEST_F(Misuse, EveryCallIsSafeAfterClose) {
  const auto manager = Connect();
  RunSteps(*manager, 1);
  const std::string saved = manager->SaveProgress();
  manager->Close();
  manager->Close();
  float value = 0;
  manager->RegisterState("late", Tensor(&value, 1));
  manager->ReportError("late");
  manager->Record("late", 1);
  manager->ExtendDeadline(absl::InfiniteDuration());
  manager->RequestDrain();
  EXPECT_THAT(manager->StartStep(), Fails(StatusCode::kCancelled, "lose"));
  EXPECT_THAT(manager->ShouldCommit(), Fails(StatusCode::kCancelled, "lose"));
  EXPECT_THAT(manager->Finish(), Fails(StatusCode::kCancelled, "lose"));
  EXPECT_EQ(manager->SaveProgress(), saved) << "a last checkpoint can still be written";
}

TEST_F(Misuse, ABadArgumentFailsItsWorkAndRefusesOnlyThatStep) {
  const auto manager = Connect({.max_retries = 100});
  ProcessGroup& group = manager->process_group();
  std::array<float, 4> floats{};
  std::array<bool, 4> flags{};
  const Tensor good(floats);
  void* const odd = reinterpret_cast<char*>(floats.data()) + 1;
  const std::vector<std::pair<const char*, std::function<Work()>>> calls = {
      {"null", [&] { return group.Allreduce({nullptr, 4, DataType::kFloat32}); }},
      {"align", [&] { return group.Allreduce({odd, 1, DataType::kFloat32}); }},
      {"type", [&] { return group.Allreduce({good.data(), 4, static_cast<DataType>(99)}); }},
      {"", [&] { return group.Allreduce({good.data(), SIZE_MAX / 2, DataType::kFloat32}); }},
      {"GPU",
       [&] { return group.Allreduce({good.data(), 4, good.type(), {Device::Kind::kCuda}}); }},
      {"bool", [&] { return group.Allreduce(Tensor(flags), ReduceOp::kAverage); }},
      {"", [&] { return group.Allreduce(good, static_cast<ReduceOp>(99)); }},
      {"weight", [&] { return group.Allreduce(good, ReduceOp::kAverage, -1); }},
      {"weight", [&] { return group.Allreduce(good, ReduceOp::kMax, 1); }},
      {"root", [&] { return group.Broadcast(good, 1); }},
      {"output", [&] { return group.Allgather(good.Slice(0, 1), good.Slice(2, 2)); }},
      {"input", [&] { return manager->replica_group().ReduceScatter(good.Slice(0, 1), good); }},
  };
  for (const auto& [word, call] : calls) {
    Begin(*manager);
    const absl::Status failure = call().Wait();
    EXPECT_THAT(failure, Fails(StatusCode::kInvalidArgument, word));
    EXPECT_FALSE(Require(manager->ShouldCommit())) << failure;
    EXPECT_THAT(manager->last_error(), HasSubstr(std::string(failure.message())));
  }
  RunSteps(*manager, 1);
}

TEST_F(Misuse, TooManyCollectivesInFlightAreRefused) {
  Team team(2, With());
  team.Run([](Manager& manager, int) { Begin(manager); });
  ProcessGroup& group = team.at(0).process_group();
  for (int call = 0; call < 1024; ++call) ASSERT_FALSE(group.Barrier().done());
  EXPECT_THAT(group.Barrier().Wait(), Fails(StatusCode::kResourceExhausted, "1024"));
  team.Run([](Manager& manager, int) {
    EXPECT_FALSE(Require(manager.ShouldCommit()));
    RunSteps(manager, 1);
  });
}

TEST_F(Misuse, BadStateIsAFinalErrorThatNamesIt) {
  float value = 0;
  const Tensor good(&value, 1);
  const std::vector<std::function<void(Manager&)>> mistakes = {
      [&](Manager& m) { m.RegisterState("culprit", Tensor(nullptr, 1, DataType::kFloat32)); },
      [&](Manager& m) { m.RegisterState("culprit", SaveState(), LoadState()); },
      [&](Manager& m) {
        m.RegisterState("culprit", good);
        m.RegisterState("culprit", good);
      },
      [&](Manager& m) {
        Begin(m);
        m.RegisterState("culprit", good);
        m.ShouldCommit().IgnoreError();
      },
  };
  for (size_t i = 0; i < mistakes.size(); ++i) {
    const auto manager = Connect({.job = std::to_string(i)});
    mistakes[i](*manager);
    const absl::Status failure = manager->StartStep().status();
    EXPECT_THAT(failure.ToString(), HasSubstr(i < 3 ? "culprit" : "inside a step")) << i;
    EXPECT_EQ(manager->StartStep().status(), failure);
  }
}

// Replica a trains alone. Replica b tries to join, and must fail with a's state unharmed.
class BadJoiner : public WithLighthouse, public ::testing::WithParamInterface<HealMode> {
 protected:
  absl::Status Join() {
    team_.at(0).RegisterState("weights", Tensor(weights_));
    RunSteps(team_.at(0), 1);
    absl::Status failure;
    std::atomic<bool> failed = false;
    team_.Run([&](Manager& manager, int replica) {
      if (replica == 1) {
        failure = manager.StartStep().status();
        failed = true;
        return;
      }
      while (!failed) {
        Begin(manager);
        Require(manager.ShouldCommit());
      }
      // The joiner is still open, and holds nobody up.
      for (const int64_t goal = manager.step() + 3; manager.step() < goal;) {
        Begin(manager);
        Require(manager.ShouldCommit());
      }
    });
    EXPECT_THAT(weights_, ElementsAre(1, 2, 3, 4));
    return failure;
  }

  Manager& joiner() { return team_.at(1); }

  std::array<float, 4> weights_ = {1, 2, 3, 4};
  Team team_{2, With({.min_replicas = 1, .heal = GetParam()})};
};
INSTANTIATE_IN_BOTH_HEAL_MODES(BadJoiner);

TEST_P(BadJoiner, WithOtherShapesIsToldBothAndKeepsItsState) {
  std::array<float, 3> own = {7, 7, 7};
  joiner().RegisterState("weights", Tensor(own));
  EXPECT_THAT(Join(), AllOf(Fails(StatusCode::kFailedPrecondition, "weights"),
                            Fails(StatusCode::kFailedPrecondition, "3 x fp32"),
                            Fails(StatusCode::kFailedPrecondition, "4 x fp32")));
  EXPECT_THAT(own, Each(7));
}

TEST_P(BadJoiner, WithOtherNamesIsToldBoth) {
  std::array<float, 4> own{};
  joiner().RegisterState("parameters", Tensor(own));
  EXPECT_THAT(Join(), AllOf(Fails(StatusCode::kFailedPrecondition, "weights"),
                            Fails(StatusCode::kFailedPrecondition, "parameters")));
}

TEST_P(BadJoiner, WhoseLoadCallbackThrowsGetsTheText) {
  joiner().RegisterState(
      "weights", [] { return State(); },
      [](const State&) -> absl::Status { throw std::runtime_error("no such layer"); });
  EXPECT_THAT(Join().ToString(), HasSubstr("no such layer"));
}

TEST_F(Misuse, ANewManagerUnderTheSameNameRetiresTheOld) {
  const auto old = Connect({.replica = "twin"});
  const auto young = Connect({.replica = "twin"});
  EXPECT_THAT(old->StartStep(), Fails(StatusCode::kAborted, "twin"));
  RunSteps(*young, 1);
}

TEST(WrongAddress, OfAServerThatNeverAnswersTimesOut) {
  ReservedPort mute;
  mute.Listen();
  EXPECT_THAT(
      Manager::Connect({.address = mute.address(), .lighthouse_timeout = absl::Milliseconds(300)}),
      Fails(StatusCode::kDeadlineExceeded, "Check the address"));
}

TEST_F(Misuse, ADataPortTakenForTheLighthouseTimesOutAndDisturbsNobody) {
  const ReservedPort port;
  const auto manager = Connect({.data_port = port.port()});
  EXPECT_THAT(
      Manager::Connect({.address = port.address(), .lighthouse_timeout = absl::Milliseconds(300)}),
      Fails(StatusCode::kDeadlineExceeded, port.address()));
  RunSteps(*manager, 1);
}

TEST_F(Misuse, ADataPortInUseIsNamedAndIsFreeAgainAfterClose) {
  const ReservedPort port;
  const auto first = Connect({.data_port = port.port()});
  const absl::Status failure = Manager::Connect(With({.data_port = port.port()})).status();
  EXPECT_THAT(failure.ToString(),
              AllOf(HasSubstr(port.address()), HasSubstr("in use"), HasSubstr("data_port")));
  first->Close();
  EXPECT_OK(Manager::Connect(With({.data_port = port.port()})));
}

TEST_F(Misuse, StrayBytesOnADataPortAbortNoStep) {
  const ReservedPort port;
  // The middle replica of three accepts a connection, whichever rank of a pair is the one to dial.
  std::vector<std::unique_ptr<Manager>> managers;
  for (const std::string name : {"a", "b", "c"}) {
    managers.push_back(
        Connect({.replica = name, .min_replicas = 3, .data_port = name == "b" ? port.port() : 0}));
  }
  std::mt19937 random(4);  // NOLINT(cert-msc51-cpp)
  std::vector<net::Descriptor> strays;
  for (int round = 0; round < 3; ++round) {
    for (const size_t length : {0, 1, 18, 100, 5000}) {
      std::string bytes = round == 0 ? "GET / HTTP/1.1\r\n\r\n" : "";
      while (bytes.size() < length) bytes.push_back(static_cast<char>(random()));
      const net::Descriptor& stray = strays.emplace_back(ConnectToLoopback(port.port()));
      ASSERT_TRUE(stray.valid());
      send(stray.get(), bytes.data(), length, MSG_NOSIGNAL);
    }
    std::vector<std::future<void>> steps;
    steps.reserve(managers.size());
    for (const auto& manager : managers) {
      steps.push_back(std::async(std::launch::async, [&manager] {
        Begin(*manager);
        int32_t value = 1;
        EXPECT_OK(manager->Allreduce(Tensor(&value, 1)).Wait());
        EXPECT_EQ(value, 3);
        Commit(*manager);
      }));
    }
    for (auto& step : steps) step.get();
  }
  EXPECT_THAT(lighthouse_.events(LocalLighthouse::Kind::kAborted), IsEmpty());
}

TEST(CorruptRecord, IsRefusedAndLeftUntouchedWhileOtherJobsRun) {
  const TempDir dir;
  const auto store = [&] {
    return server::LighthouseOptions{.store = Require(server::OpenStore("file:" + dir.path()))};
  };
  {
    const LocalLighthouse lighthouse(store());
    RunSteps(*Require(Manager::Connect(Patient(lighthouse.address(), {.job = "precious"}))), 2);
  }
  std::filesystem::path record;
  for (const auto& entry : std::filesystem::directory_iterator(dir.path())) {
    if (entry.path().filename().string().starts_with("job-precious")) record = entry;
  }
  const std::string whole = ReadFile(record);
  std::string flipped = whole;
  flipped[flipped.size() - 20] ^= 4;

  for (const std::string& damaged : {flipped, whole.substr(0, whole.size() / 2), std::string()}) {
    WriteFile(record, damaged);
    const LocalLighthouse lighthouse(store());
    EXPECT_THAT(Manager::Connect(Patient(lighthouse.address(), {.job = "precious"})),
                AllOf(Fails(StatusCode::kDataLoss, "left untouched"),
                      Fails(StatusCode::kDataLoss, record.stem().string())));
    const std::string other = "other-" + std::to_string(damaged.size());
    RunSteps(*Require(Manager::Connect(Patient(lighthouse.address(), {.job = other}))), 1);
    EXPECT_EQ(ReadFile(record), damaged);
  }
}

// Replica a is blocked on replica b, which does nothing. Another thread closes a.
class CloseFromAnotherThread : public WithLighthouse {
 protected:
  void ExpectCancelled(const std::function<absl::Status(Manager&)>& blocking_call) {
    auto result = std::async(std::launch::async, blocking_call, std::ref(team_.at(0)));
    // The answer is the same should Close come first.
    EXPECT_EQ(result.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
    team_.at(0).Close();
    EXPECT_THAT(result.get(), Fails(StatusCode::kCancelled, ""));
  }

  void BeginBoth() {
    team_.Run([](Manager& manager, int) { Begin(manager); });
  }

  Team team_{2, With()};
};

TEST_F(CloseFromAnotherThread, EndsAWaitForAQuorum) {
  ExpectCancelled([](Manager& manager) { return manager.StartStep().status(); });
}

TEST_F(CloseFromAnotherThread, EndsAWaitForACollective) {
  BeginBoth();
  ExpectCancelled([](Manager& manager) { return manager.process_group().Barrier().Wait(); });
}

TEST_F(CloseFromAnotherThread, EndsAWaitForAVerdict) {
  BeginBoth();
  ExpectCancelled([](Manager& manager) { return manager.ShouldCommit().status(); });
}

TEST_F(CloseFromAnotherThread, EndsAVoteThatWaitsForACollective) {
  BeginBoth();
  ExpectCancelled([](Manager& manager) {
    (void)manager.process_group().Barrier();
    return manager.ShouldCommit().status();
  });
}

}  // namespace
}  // namespace lightship::test
