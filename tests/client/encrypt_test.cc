// The option `encrypt`, with a proxy before every data port.

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "client/src/config.h"
#include "lib/protocol/common/formats.h"
#include "tests/client/fixture.h"
#include "tests/support/log_capture.h"
#include "tests/support/proxied_ports.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

constexpr size_t kMarkedValues = 300'000;

// Values whose bytes are the 16 of `marker`, over and over.
std::vector<float> Marked(const std::string& marker) {
  std::vector<float> values(kMarkedValues);
  auto* bytes = reinterpret_cast<char*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(float); ++i) bytes[i] = marker[i % marker.size()];
  return values;
}

class Overheard : public WithLighthouse {
 protected:
  Options Tapped(Options options) const {
    options = With(std::move(options));
    options.address = ports_.address();
    return options;
  }

  // Has a and b train until b has been healed and has contributed. Returns b's weights.
  std::vector<float> Heal(Options options, const std::vector<float>& state,
                          const std::function<void(TcpProxy&)>& prepare) {
    std::vector<float> held = state;
    std::vector<float> healed(state.size());
    options.replica = "a";
    const auto a = Require(Manager::Connect(Tapped(options)));
    a->RegisterState("weights", Tensor(held));
    RunSteps(*a, 1);
    options.replica = "b";
    const auto b = Require(Manager::Connect(Tapped(options)));
    b->RegisterState("weights", Tensor(healed));
    prepare(ports_.proxy("a"));
    const auto train = [](Manager* manager) {
      for (bool both = false; !both;) {
        Begin(*manager);
        both = manager->num_participants() == 2;
        both = Require(manager->ShouldCommit()) && both;
      }
    };
    auto joiner = std::async(std::launch::async, train, b.get());
    train(a.get());
    joiner.get();
    return healed;
  }

  ProxiedPorts ports_{lighthouse_.address()};
};

// The parameter is `encrypt`. Without it the marker must show, or the test would prove nothing.
class Marker : public Overheard, public testing::WithParamInterface<bool> {};

TEST_P(Marker, InGradientsAndCollectivesShowsOnlyInTheClear) {
  const std::vector<std::string> markers = {"gradients-secret", "own-collectives!",
                                            "inside-a-replica"};
  Team team(2, Tapped({.ranks_per_replica = 2, .encrypt = GetParam()}));
  const std::vector<TcpProxy*> taps = {&ports_.proxy("a", 0), &ports_.proxy("a", 1),
                                       &ports_.proxy("b", 0), &ports_.proxy("b", 1)};
  for (TcpProxy* tap : taps) tap->Record();
  team.Run([&](Manager& manager, int) {
    std::vector<float> gradients(kMarkedValues);
    GradientSync sync(manager);
    sync.Add("gradients", Tensor(gradients));
    Begin(manager);
    EXPECT_EQ(sync.batches().size(), 1);
    std::ranges::copy(Marked(markers[0]), gradients.begin());
    for (const auto& [group, marker] : {std::pair(&manager.process_group(), markers[1]),
                                        std::pair(&manager.replica_group(), markers[2])}) {
      std::vector<float> values = Marked(marker);
      EXPECT_OK(group->Allreduce(Tensor(values), ReduceOp::kMax).Wait());
      EXPECT_TRUE(values == Marked(marker));
    }
    EXPECT_TRUE(Require(sync.Commit()));
    EXPECT_TRUE(gradients == Marked(markers[0]));
  });
  for (const std::string& marker : markers) {
    const bool seen =
        std::ranges::any_of(taps, [&](TcpProxy* tap) { return tap->Carried(marker); });
    EXPECT_EQ(seen, !GetParam()) << marker;
  }
}

TEST_P(Marker, InStateShowsOnlyInTheClear) {
  const std::string marker = "weights-of-model";
  for (const HealMode mode : {HealMode::kBlocking, HealMode::kOverlapped, HealMode::kRolling}) {
    const Options options = {
        .job = std::to_string(static_cast<int>(mode)), .heal = mode, .encrypt = GetParam()};
    EXPECT_TRUE(Heal(options, Marked(marker), [](TcpProxy& tap) { tap.Record(); }) ==
                Marked(marker));
    EXPECT_EQ(ports_.proxy("a").Carried(marker), !GetParam()) << *options.job;
  }
}

TEST_P(Marker, TheSecretIsInTheStoreOnlyWithoutEncrypt) {
  const TempDir store;
  const LocalLighthouse lighthouse({.store = Require(server::OpenStore("file:" + store.path()))});
  Team(2, Patient(lighthouse.address(), {.encrypt = GetParam()})).Run([](Manager& manager, int) {
    RunSteps(manager, 1);
  });
  const std::string file = ReadFile(store / (protocol::JobKey({"default", ""}) + ".record"));
  const auto record = Require(protocol::DecodeJobRecord(file.substr(file.find('\n') + 1)));
  ASSERT_TRUE(record.has_plan());
  EXPECT_EQ(record.secret().empty(), GetParam());
}

INSTANTIATE_TEST_SUITE_P(, Marker, testing::Bool(),
                         [](const auto& each) { return each.param ? "Encrypted" : "InTheClear"; });

TEST_F(Overheard, AChangedByteAbortsTheStepAndTheRetryIsExact) {
  Team team(2, Tapped({.encrypt = true}));
  ports_.proxy("b").ChangeByteAt(TcpProxy::Direction::kToTarget, 200'000);
  team.Run([](Manager& manager, int) {
    for (const bool sound : {false, true}) {
      std::vector<float> values(kMarkedValues, 1);
      Begin(manager);
      manager.Allreduce(Tensor(values)).Wait().IgnoreError();
      ASSERT_EQ(Require(manager.ShouldCommit()), sound);
      if (!sound) {
        EXPECT_THAT(manager.last_error(), HasSubstr("TLS failed"));
      }
      EXPECT_EQ(std::ranges::count(values, 2) == kMarkedValues, sound);
    }
  });
}

void ChangeAByteOfTheState(TcpProxy& tap) {
  tap.ChangeByteAt(TcpProxy::Direction::kFromTarget, 20'000);
}

// State as small as this has only one connection, so no other can make up for it.
TEST_F(Overheard, AChangedByteInAHealAbortsItAndIsNeverApplied) {
  const std::vector<float> state(10'000, 3);
  EXPECT_TRUE(Heal({.encrypt = true}, state, ChangeAByteOfTheState) == state);
  lighthouse_.AwaitEvent(LocalLighthouse::Kind::kAborted, "TLS failed");
}

TEST_F(Overheard, AChangedByteInARollingHealIsNeverApplied) {
  const std::vector<float> state = Marked("weights-of-model");
  EXPECT_TRUE(Heal({.heal = HealMode::kRolling, .encrypt = true}, state, ChangeAByteOfTheState) ==
              state);
  EXPECT_TRUE(ports_.proxy("a").changed_a_byte());
}

using EncryptOption = WithLighthouse;

TEST_F(EncryptOption, IsSharedAndAReplicaWithoutItIsRefused) {
  const auto first = Connect({.encrypt = true});
  EXPECT_THAT(Manager::Connect(With()),
              Fails(StatusCode::kFailedPrecondition, "encrypt is false here and true in the job"));
}

TEST_F(EncryptOption, RefusesNcclAndSaysThatItAvoidsIt) {
  EXPECT_THAT(Manager::Connect(With({.backend = Backend::kNccl, .encrypt = true})),
              Fails(StatusCode::kInvalidArgument, "set backend to gloo"));
  const LogCapture log;
  const client::Config config = Require(client::Resolve({.encrypt = true}));
  EXPECT_EQ(config.backend, Backend::kGloo);
  log.AwaitLine("through the host and not by NCCL");
  EXPECT_THAT(config.identity.capabilities().needs(), testing::Contains("encrypt"));
}

// Resolve connects to nothing.
TEST_F(EncryptOption, WarnsIfTheSecretCrossesTheNetworkInTheClear) {
  const LogCapture log;
  ASSERT_OK(client::Resolve({.address = "127.0.0.1:1,unix:/sidecar", .encrypt = true}));
  ASSERT_OK(client::Resolve({.address = "plain.invalid:1"}));
  ASSERT_OK(client::Resolve({.address = "unix:/sidecar,far.invalid:1", .encrypt = true}));
  log.AwaitLine("its secrets come from far.invalid:1 with no TLS");
  EXPECT_EQ(log.Lines("with no TLS").size(), 1);
}

}  // namespace
}  // namespace lightship::test
