// State that differs between replicas is found, and healed or named.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/src/step_loop.h"
#include "server/sidecar/server.h"
#include "tests/gradients/lab.h"
#include "tests/support/heal_modes.h"

namespace lightship::test {
namespace {

using absl::StatusCode;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::SizeIs;

constexpr int kEvery = 5;

// Replicas that each read a flag for themselves could stop a step apart, and the later one would
// wait for the other for ever. So they vote on it.
void ProposeToStop(Manager& manager, bool stop) {
  manager.Record("stop", stop ? 1 : 0, ReduceOp::kMax);
}
bool AgreedToStop(const Manager& manager) { return manager.metrics()["stop"] > 0; }

// Commits steps until an error, and returns that, or until `stop`. `after_commit` is the update.
absl::Status TrainUntilError(Manager& manager, const std::function<void()>& after_commit,
                             const std::atomic<bool>& stop = false) {
  GradientSync sync(manager);
  while (!AgreedToStop(manager)) {
    RETURN_IF_ERROR(manager.StartStep().status());
    ProposeToStop(manager, stop);
    ASSIGN_OR_RETURN(const bool committed, sync.Commit());
    if (committed) after_commit();
  }
  return absl::OkStatus();
}

class Audit : public ::testing::TestWithParam<HealMode> {
 protected:
  // Flips one bit on one rank of b, and trains until that has been found and b is back.
  static int64_t FlipAndRecover(Manager& manager, Learner& learner, uint8_t& byte) {
    // Waits until the audits that follow a heal are over.
    const int64_t earliest = manager.step() + 2;
    learner.BeginWhen([&] { return manager.step() >= earliest && manager.step() % kEvery == 1; });
    learner.FinishStep();
    if (manager.replica() == "b" && manager.rank() == manager.ranks_per_replica() - 1) byte ^= 4;
    const int64_t audit = manager.step() + kEvery - 2;
    learner.BeginWhen([&] { return manager.step() > audit && manager.num_participants() == 3; });
    learner.FinishStep();
    return audit;
  }

  static void ExpectFlipsToBeHealed(int ranks, int min_replicas) {
    Journal journal(ranks, 6);
    Lab lab(3, {.ranks_per_replica = ranks,
                .min_replicas = min_replicas,
                .global_batches = 6,
                .heal = GetParam(),
                .audit_every = kEvery});
    std::array<int64_t, 2> audits{};
    lab.Run([&](Manager& manager, int replica) {
      std::vector<uint8_t> table(10'000);
      manager.RegisterState("table", Tensor(table));
      Learner learner(manager, journal);
      learner.Assemble(3);
      learner.FinishStep();
      // With a clean audit in between, a second flip does not count as a repeated fault.
      for (int64_t& audit : audits) {
        const int64_t step = FlipAndRecover(manager, learner, table[7'777]);
        if (replica == 0 && manager.rank() == 0) audit = step;
        EXPECT_EQ(table[7'777], 0);
        learner.Train(2 + kEvery);
      }
    });
    const auto found = lab.lighthouse.events(LocalLighthouse::Kind::kDiverged);
    ASSERT_THAT(found, SizeIs(2));
    for (size_t i = 0; i < found.size(); ++i) {
      EXPECT_EQ(found[i].replica, "b");
      EXPECT_EQ(found[i].step, audits[i]);
      EXPECT_THAT(found[i].text, AllOf(HasSubstr("\"table\" differs"),
                                       HasSubstr("b/" + std::to_string(ranks - 1))));
    }
    EXPECT_EQ(journal.Wasted("a") + journal.Wasted("c"), 0);
    journal.Check();
  }
};
INSTANTIATE_IN_BOTH_HEAL_MODES(Audit);

TEST_P(Audit, FindsNamesAndHealsAFlippedBit) { ExpectFlipsToBeHealed(1, 2); }
TEST_P(Audit, HealsAFlippedBitInOneShard) { ExpectFlipsToBeHealed(2, 2); }
TEST_P(Audit, HealsAFlippedBitInAReplicaThatTheJobCannotDoWithout) { ExpectFlipsToBeHealed(1, 3); }

TEST_P(Audit, SendsAwayOnlyTheReplicaThatDiffersAgain) {
  std::atomic<bool> sent_away = false;
  Lab lab(3, {.min_replicas = 2, .heal = GetParam(), .audit_every = kEvery});
  lab.Run([&](Manager& manager, int replica) {
    std::array<uint8_t, 2> bytes{};
    manager.RegisterState("sound", Tensor(bytes.data(), 1));
    manager.RegisterState("stuck", Tensor(&bytes[1], 1));
    Assemble(manager, 3);
    const int64_t from = manager.step() + 3;
    Require(manager.ShouldCommit());
    const auto update = [&] {
      if (replica == 1 && manager.step() >= from) bytes[1] = 1;
    };
    const absl::Status error = TrainUntilError(manager, update, sent_away);
    if (replica != 1) {
      EXPECT_OK(error);
      return;
    }
    sent_away = true;
    EXPECT_THAT(error,
                Fails(StatusCode::kDataLoss,
                      "the state of b differs from the majority's again: \"stuck\" differs"));
  });
}

TEST(AuditWithoutMajority, EndsTheJobAndNamesTheTensor) {
  for (const int replicas : {2, 3}) {
    Lab(replicas, {.audit_every = kEvery}).Run([](Manager& manager, int replica) {
      std::array<int32_t, 2> values{};
      manager.RegisterState("sound", Tensor(values.data(), 1));
      manager.RegisterState("drifting", Tensor(&values[1], 1));
      const absl::Status error = TrainUntilError(manager, [&] {
        if (manager.step() == 3) values[1] = replica;
      });
      EXPECT_THAT(error, Fails(StatusCode::kDataLoss, "no majority: \"drifting\" differs"));
      EXPECT_EQ(manager.step(), kEvery);
    });
  }
}

TEST(AuditOfPerReplicaState, LeavesItOut) {
  Lab(2, {.audit_every = 1}).Run([](Manager& manager, int replica) {
    int32_t statistics = 0;
    manager.RegisterState("statistics", Tensor(&statistics, 1), {.replicated = false});
    for (int step = 0; step < 4; ++step) {
      Begin(manager);
      statistics += replica;
      EXPECT_TRUE(Require(manager.ShouldCommit()));
    }
  });
}

// Large state is hashed while the step computes, which must not turn this program's habit into an
// error. It was harmless when the hashes came first.
TEST(AuditBesideCompute, IsRepeatedBeforeTheComputeIfTheStepChangesTheState) {
  Lab lab(2, {.audit_every = 1});
  lab.Run([](Manager& manager, int replica) {
    std::vector<uint8_t> large(2 << 20);
    std::vector<uint8_t> scratch(4);
    manager.RegisterState("large", Tensor(large));
    manager.RegisterState("scratch", Tensor(scratch));
    int refusals = 0;
    while (Require(manager.StartStep(5))) {
      const bool committed = Require(manager.ShouldCommit());
      // This stands for a change that the first hashes happen to catch on one replica only.
      scratch[0] = committed && manager.step() == 2 && replica == 1 ? 1 : 0;
      refusals += committed ? 0 : 1;
    }
    EXPECT_EQ(refusals, 1);
  });
  EXPECT_THAT(lab.lighthouse.events(LocalLighthouse::Kind::kDiverged), SizeIs(0));
}

TEST(AuditOfFrozenState, FindsAFlippedBitWithinSixteenAuditsButNotInEach) {
  Lab(2, {.audit_every = 2}).Run([](Manager& manager, int replica) {
    std::vector<uint8_t> base(2 << 20);
    manager.RegisterState("base", Tensor(base), {.frozen = true});
    const absl::Status error = TrainUntilError(manager, [&] {
      if (manager.step() == 3) base.back() = replica;
    });
    EXPECT_THAT(error, Fails(StatusCode::kDataLoss, "no majority: \"base\" differs"));
    EXPECT_EQ(manager.step(), 2 * 15);
  });
}

// Each rank registers its tensors one by one, and reaches the lighthouse through a sidecar.
class AuditOfManyTensors : public ::testing::Test {
 protected:
  static constexpr size_t kFlipped = 76'543;

  static std::string NameOf(size_t tensor) {
    return absl::StrCat("model.decoder.layers.", tensor / 1000, ".mixture.experts.", tensor % 1000,
                        ".down_projection.weight");
  }
  static std::string Finding() { return ": \"" + NameOf(kFlipped) + "\" differs between "; }

  void Run(int replicas, size_t tensors,
           const std::function<void(Manager&, std::vector<uint8_t>&)>& body) {
    const auto sidecar =
        Require(server::SidecarServer::Start({.lighthouse = lighthouse_.address()}));
    Team team(replicas, Patient(sidecar->address(), {.audit_every = kEvery}));
    team.Run([&](Manager& manager, int) {
      std::vector<uint8_t> bytes(tensors);
      for (size_t i = 0; i < tensors; ++i) manager.RegisterState(NameOf(i), Tensor(&bytes[i], 1));
      body(manager, bytes);
    });
  }

  LocalLighthouse lighthouse_;
};

TEST_F(AuditOfManyTensors, NamesAndHealsTheOneThatDiffersWithinAStep) {
  Run(3, 100'000, [](Manager& manager, std::vector<uint8_t>& bytes) {
    while (Require(manager.StartStep(kEvery + 1))) {
      if (!Require(manager.ShouldCommit())) continue;
      if (manager.step() == kEvery && manager.replica() == "b") bytes[kFlipped] = 1;
    }
    EXPECT_EQ(bytes[kFlipped], 0);
  });
  const auto found = lighthouse_.events(LocalLighthouse::Kind::kDiverged);
  ASSERT_THAT(found, SizeIs(1));
  EXPECT_THAT(found[0].text, HasSubstr(Finding()));
}

TEST_F(AuditOfManyTensors, NamesTheOneThatDiffersBetweenSteps) {
  Run(2, 100'000, [](Manager& manager, std::vector<uint8_t>& bytes) {
    Begin(manager);
    ASSERT_TRUE(Require(manager.ShouldCommit()));
    if (manager.replica() == "b") bytes[kFlipped] = 1;
    EXPECT_THAT(Require(client::StepLoop::Of(manager).Audit()).finding(), HasSubstr(Finding()));
  });
}

TEST_F(AuditOfManyTensors, NamesSomeIfAllDiffer) {
  Run(2, 10'000, [](Manager& manager, std::vector<uint8_t>& bytes) {
    const absl::Status error =
        TrainUntilError(manager, [&] { std::ranges::fill(bytes, manager.replica()[0]); });
    EXPECT_THAT(error, AllOf(Fails(StatusCode::kDataLoss, ": \"model.decoder."),
                             Fails(StatusCode::kDataLoss, ".weight\" and others differ between")));
  });
}

// Adam with a schedule and a loss scale. Like PyTorch's, it has no moments until its first step.
struct Optimizer {
  std::vector<double> weights;
  std::vector<double> moments;  // The first and the second of each weight, and then the steps.
  double learning_rate = 0.05;
  double loss_scale = 1024;

  void Update(const std::vector<double>& scaled_gradient) {
    if (std::ranges::all_of(scaled_gradient, [](double x) { return std::isfinite(x); })) {
      moments.resize(2 * weights.size() + 1);
      const double steps = ++moments.back();
      for (size_t i = 0; i < weights.size(); ++i) {
        const double gradient = scaled_gradient[i] / loss_scale;
        double& mean = moments[2 * i];
        double& square = moments[2 * i + 1];
        mean += 0.1 * (gradient - mean);
        square += 0.01 * (gradient * gradient - square);
        weights[i] -= learning_rate * mean / (1 - std::pow(0.9, steps)) /
                      (std::sqrt(square / (1 - std::pow(0.99, steps))) + 1e-8);
      }
    } else {
      loss_scale /= 2;
    }
    learning_rate /= 1 + learning_rate;
  }

  void RegisterAllButTheSchedule(Manager& manager) {
    manager.RegisterState("weights", Tensor(weights));
    manager.RegisterState("scaler", Tensor(&loss_scale, 1));
    manager.RegisterState(
        "adam",
        [this] {
          State state;
          if (!moments.empty()) state.tensors.push_back({"moments", Tensor(moments)});
          return state;
        },
        [this](const State& state) {
          moments.clear();
          for (const auto& [name, tensor] : state.tensors) {
            const auto* data = static_cast<const double*>(tensor.data());
            moments.assign(data, data + tensor.count());
          }
          return absl::OkStatus();
        });
  }
};

class HealedOptimizer : public ::testing::TestWithParam<HealMode> {
 protected:
  static constexpr int kBatches = 4;
  static constexpr int64_t kOverflowingBatch = 9;

  static std::vector<double> ScaledGradient(const Optimizer& optimizer,
                                            const std::vector<int64_t>& batches) {
    std::vector<double> gradient(optimizer.weights.size());
    for (const int64_t batch : batches) {
      Model().Accumulate(optimizer.weights, batch, 0, gradient);
      if (batch == kOverflowingBatch) gradient[0] = std::numeric_limits<double>::infinity();
    }
    for (double& element : gradient) element *= optimizer.loss_scale;
    return gradient;
  }

  // c joins after the scale has backed off. Returns once it has contributed to 20 steps, or left.
  absl::Status Train(Manager& manager, int replica, Optimizer& optimizer) {
    std::vector<double> gradient(optimizer.weights.size());
    GradientSync sync(manager, {.op = ReduceOp::kSum});
    sync.Add("weights", Tensor(gradient));
    if (replica == 2) lab_.AwaitStep(5);
    for (int together = 0; together < 20 && !AgreedToStop(manager);) {
      RETURN_IF_ERROR(manager.StartStep().status());
      ProposeToStop(manager, c_has_left_);
      std::ranges::copy(ScaledGradient(optimizer, sync.batches()), gradient.begin());
      ASSIGN_OR_RETURN(const bool committed, sync.Commit());
      if (!committed) continue;
      optimizer.Update(gradient);
      if (manager.num_participants() == 3) ++together;
    }
    return absl::OkStatus();
  }

  std::atomic<bool> c_has_left_ = false;
  Lab lab_{3, {.min_replicas = 2, .global_batches = kBatches, .heal = GetParam()}};
  std::array<Optimizer, 3> optimizers_ = {Optimizer{Model().InitialWeights(0)},
                                          Optimizer{Model().InitialWeights(0)},
                                          Optimizer{Model().InitialWeights(1)}};
};
INSTANTIATE_IN_BOTH_HEAL_MODES(HealedOptimizer);

TEST_P(HealedOptimizer, ThatHadNeverSteppedEqualsItsPeersTwentyStepsLater) {
  lab_.Run([&](Manager& manager, int replica) {
    Optimizer& optimizer = optimizers_[replica];
    optimizer.RegisterAllButTheSchedule(manager);
    manager.RegisterState("schedule", Tensor(&optimizer.learning_rate, 1));
    EXPECT_OK(Train(manager, replica, optimizer));
  });
  Optimizer single{Model().InitialWeights(0)};
  for (int64_t step = 0; step < lab_.team.at(0).step(); ++step) {
    single.Update(ScaledGradient(single, GlobalBatches(step, kBatches)));
  }
  EXPECT_EQ(optimizers_[2].loss_scale, 512);
  EXPECT_EQ(optimizers_[2].weights, optimizers_[0].weights);
  EXPECT_EQ(optimizers_[2].moments, optimizers_[0].moments);
  EXPECT_LT(RelativeError(optimizers_[2].weights, single.weights), kTolerance);
  EXPECT_THAT(lab_.lighthouse.events(LocalLighthouse::Kind::kDiverged), SizeIs(0));
}

TEST_P(HealedOptimizer, WhoseScheduleIsNotRegisteredFailsTheAudit) {
  lab_.Run([&](Manager& manager, int replica) {
    optimizers_[replica].RegisterAllButTheSchedule(manager);
    const absl::Status result = Train(manager, replica, optimizers_[replica]);
    if (replica != 2) {
      EXPECT_OK(result);
      return;
    }
    EXPECT_THAT(result, AllOf(Fails(StatusCode::kDataLoss, "the state of c differs"),
                              Fails(StatusCode::kDataLoss, "\"weights\" differs"),
                              Fails(StatusCode::kDataLoss, "scheduler")));
    c_has_left_ = true;
  });
}

}  // namespace
}  // namespace lightship::test
