// Rolling heals and hot spares, with state that every update changes.

#include <atomic>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "client/src/state/checksum.h"
#include "lib/base/mutex.h"
#include "tests/gradients/lab.h"
#include "tests/support/log_capture.h"
#include "tests/support/proxied_ports.h"

namespace lightship::test {
namespace {

constexpr auto kOutward = TcpProxy::Direction::kFromTarget;
constexpr const char* kLeftovers = "did not stay current";
constexpr size_t kRolledCount = 128 << 10;
constexpr uint64_t kRolledBytes = 2 * kRolledCount * sizeof(float);

// Trains on a thread until it is destroyed. Its momentum, like PyTorch's, is made by the first
// step.
class Roller {
 public:
  struct Program {
    bool coupled = false;  // Each weight's update depends on all the others.
    bool own_collective = false;
    int64_t until = Manager::kForever;
  };
  using Witness = std::function<void(int64_t step, uint64_t hash)>;

  Roller(const Options& options, Program program, Witness witness)
      : program_(program), witness_(std::move(witness)), weights_(kRolledCount) {
    std::iota(weights_.begin(), weights_.end(), static_cast<float>(options.replica->at(0)));
    manager_ = Require(Manager::Connect(options));
    manager_->RegisterState("weights", Tensor(weights_));
    manager_->RegisterState(
        "optimizer",
        [this] {
          State state = {.metadata = std::to_string(updates_)};
          if (!momentum_.empty()) state.tensors.push_back({"momentum", Tensor(momentum_)});
          return state;
        },
        [this](const State& state) {
          ++loads;
          updates_ = std::stoi(state.metadata);
          momentum_ = std::vector<float>();
          for (const auto& [name, tensor] : state.tensors) {
            const auto* data = static_cast<const float*>(tensor.data());
            momentum_.assign(data, data + tensor.count());
          }
          return absl::OkStatus();
        });
    thread_ = std::thread([this] {
      const absl::Status result = Train();
      EXPECT_TRUE(result.ok() || absl::IsCancelled(result)) << result;
      ended = true;
    });
  }

  ~Roller() {
    manager_->Close();
    thread_.join();
  }

  Manager& manager() { return *manager_; }

  std::atomic<int> followed = 0;  // Committed steps in which it had no batches, and the others.
  std::atomic<int> contributed = 0;
  std::atomic<int> steps_when_partial = 0;
  // One at the start and one at the end, unless it has missed an update.
  std::atomic<int> loads = 0;
  std::atomic<bool> ended = false;

 private:
  absl::Status Train() {
    float gradient = 0;
    GradientSync sync(*manager_);
    sync.Add("gradient", Tensor(&gradient, 1));
    for (;;) {
      ASSIGN_OR_RETURN(const bool begun, manager_->StartStep(program_.until));
      if (const std::optional<int64_t> step = manager_->committed_step()) {
        witness_(*step,
                 client::ChecksumOf(std::as_bytes(std::span(weights_)),
                                    client::ChecksumOf(std::as_bytes(std::span(momentum_)))));
      } else if (begun) {
        ++steps_when_partial;
        EXPECT_FALSE(manager_->contributing() || manager_->is_primary());
      }
      if (!begun) return absl::OkStatus();
      gradient = 0;
      for (const int64_t batch : sync.batches()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(15));
        gradient += static_cast<float>(batch % 7);
      }
      if (program_.own_collective) manager_->process_group().Barrier().Wait().IgnoreError();
      ASSIGN_OR_RETURN(const bool committed, sync.Commit());
      if (!committed) continue;
      Update(gradient);
      ++(manager_->contributing() ? contributed : followed);
    }
  }

  void Update(float gradient) {
    momentum_.resize(weights_.size());
    const float rate = 0.1F / static_cast<float>(10 + ++updates_);
    const float shared =
        program_.coupled ? std::reduce(weights_.begin(), weights_.end()) / 1e6F : 0;
    for (size_t i = 0; i < weights_.size(); ++i) {
      momentum_[i] = 0.9F * momentum_[i] + gradient + shared + 0.01F * weights_[i];
      weights_[i] -= rate * momentum_[i];
    }
  }

  const Program program_;
  const Witness witness_;
  std::vector<float> weights_;
  std::vector<float> momentum_;
  int updates_ = 0;
  std::unique_ptr<Manager> manager_;
  std::thread thread_;
};

class RollingHeal : public ::testing::Test {
 protected:
  using EventKind = LocalLighthouse::Kind;

  ~RollingHeal() override {
    EXPECT_THAT(lighthouse_.events(EventKind::kDiverged), ::testing::IsEmpty());
    EXPECT_THAT(lighthouse_.events(EventKind::kRolledBack), ::testing::IsEmpty());
  }

  // Each whole state of one step and lane must be the same, whoever has it.
  Roller& Start(const std::string& name) {
    for (int rank = 0; rank < options_.ranks_per_replica.value_or(1); ++rank) {
      Options options = Patient(ports_.address(), options_);
      options.replica = name;
      options.rank = rank;
      options.drain_on_sigterm = false;
      rollers_[name].push_back(
          std::make_unique<Roller>(options, program_, [this, name](int64_t step, uint64_t hash) {
            const base::MutexLock lock(mutex_);
            EXPECT_EQ(hashes_.emplace(step, hash).first->second, hash) << name << " at " << step;
          }));
    }
    return *rollers_[name][0];
  }

  // Starts holders whose state then takes some twenty steps to get to a joiner.
  void StartSlowHolders(const std::vector<std::string>& names) {
    for (const std::string& name : names) AwaitContribution(Start(name));
    for (const std::string& name : names) {
      for (int rank = 0; rank < options_.ranks_per_replica.value_or(1); ++rank) {
        ports_.proxy(name, rank).Throttle(kOutward, kRolledBytes);
      }
      sent_before_ += Sent(name);
    }
  }

  uint64_t Sent(const std::string& name) {
    const std::vector<uint64_t> passed = ports_.proxy(name).passed(kOutward);
    return std::accumulate(passed.begin(), passed.end(), uint64_t{0});
  }

  static void AwaitContribution(const Roller& roller, int steps = 3) {
    const int until = roller.contributed + steps;
    Await("a replica to contribute", [&] { return roller.contributed >= until; });
  }

  LogCapture log_;
  Options options_ = {.heal = HealMode::kRolling};
  Roller::Program program_;
  uint64_t sent_before_ = 0;
  LocalLighthouse lighthouse_;
  ProxiedPorts ports_{lighthouse_.address()};
  base::Mutex mutex_;
  std::map<int64_t, uint64_t> hashes_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::vector<std::unique_ptr<Roller>>> rollers_;
};

TEST_F(RollingHeal, KeepsWhatHasArrivedCurrentAndLeavesNothingForTheLastStep) {
  StartSlowHolders({"a"});
  Roller& b = Start("b");
  AwaitContribution(b);
  EXPECT_GT(b.steps_when_partial, 1);
  EXPECT_THAT(log_.Lines(kLeftovers), ::testing::IsEmpty());
  EXPECT_THAT(lighthouse_.events(EventKind::kAborted), ::testing::IsEmpty());
}

TEST_F(RollingHeal, HoldsNobodyUpWhileItsChunksAreStuck) {
  Roller& a = Start("a");
  AwaitContribution(a);
  ports_.proxy("a").StallAfter(kOutward, 20'000);
  Roller& b = Start("b");
  Await("the chunks to be stuck", [&] { return ports_.proxy("a").stalled(); });
  AwaitContribution(a, 15);
  EXPECT_EQ(b.contributed, 0);
  ports_.proxy("a").Restore();
  AwaitContribution(b);
}

TEST_F(RollingHeal, EndsRightWhenAnUpdateCouplesAllTheWeights) {
  program_.coupled = true;
  StartSlowHolders({"a"});
  AwaitContribution(Start("b"));
  EXPECT_THAT(log_.AwaitLine(kLeftovers), ::testing::HasSubstr("optimizer/momentum and weights"));
}

TEST_F(RollingHeal, GivesEachRankItsShard) {
  options_.ranks_per_replica = 2;
  StartSlowHolders({"a"});
  AwaitContribution(Start("b"));
}

TEST_F(RollingHeal, KeepsWhatHasArrivedWhenADonorDies) {
  program_.own_collective = true;
  StartSlowHolders({"a", "b"});
  Roller& c = Start("c");
  Await("half to arrive", [&] { return Sent("a") + Sent("b") - sent_before_ > kRolledBytes / 2; });
  rollers_.erase("a");
  AwaitContribution(c);
  EXPECT_EQ(c.loads, 2);
  EXPECT_THAT(log_.Lines(kLeftovers), ::testing::IsEmpty());
}

TEST_F(RollingHeal, CostsOneAbortWhenTheJoinerDies) {
  StartSlowHolders({"a"});
  Roller& b = Start("b");
  Await("b to follow", [&] { return b.followed > 1; });
  rollers_.erase("b");
  AwaitContribution(Start("c"));
  EXPECT_THAT(lighthouse_.events(EventKind::kAborted), ::testing::SizeIs(::testing::Le(1)));
}

TEST_F(RollingHeal, IsCutShortSoThatTheLoopEndsWithWholeState) {
  program_.until = 40;
  Roller& a = Start("a");
  AwaitContribution(a, 1);
  ports_.proxy("a").StallAfter(kOutward, 20'000);
  Roller& b = Start("b");
  Await("the last step", [&] { return a.manager().step() >= 39; });
  ports_.proxy("a").Restore();
  Await("b to end", [&] { return b.ended.load(); });
  EXPECT_GT(b.steps_when_partial, 0);
  EXPECT_EQ(b.manager().outcome(), Outcome::kFinished);
  EXPECT_EQ(b.manager().committed_step(), 40);
}

TEST_F(RollingHeal, TakesOverFromALastHolderThatDrains) {
  StartSlowHolders({"a"});
  Roller& b = Start("b");
  Await("b to follow", [&] { return b.followed > 1; });
  rollers_["a"][0]->manager().RequestDrain();
  AwaitContribution(b);
  Await("a to end", [&] { return rollers_["a"][0]->ended.load(); });
  EXPECT_EQ(rollers_["a"][0]->manager().outcome(), Outcome::kDrained);
}

TEST_F(RollingHeal, MakesAHotSpareThatStepsInAtOnceWithNoTransfer) {
  options_.max_replicas = 2;
  options_.spares = Spares::kHot;
  program_.own_collective = true;
  Roller& a = Start("a");
  AwaitContribution(a);
  AwaitContribution(Start("b"));
  Roller& spare = Start("c");
  Await("the spare to be whole", [&] { return spare.followed > spare.steps_when_partial + 5; });
  EXPECT_EQ(spare.contributed, 0);
  EXPECT_EQ(a.manager().num_participants(), 2);

  const size_t heals = lighthouse_.events(EventKind::kHealed).size();
  rollers_.erase("b");
  const int followed = spare.followed;
  AwaitContribution(spare);
  EXPECT_LE(spare.followed, followed + 1);
  EXPECT_EQ(a.manager().num_participants(), 2);
  EXPECT_THAT(lighthouse_.events(EventKind::kHealed), ::testing::SizeIs(heals));
}

}  // namespace
}  // namespace lightship::test
