// Every other test trusts the checker, so here it is shown histories that are wrong.

#include "tests/support/history.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <utility>

namespace lightship::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Kind = Event::Kind;

class HistoryChecker : public ::testing::Test {
 protected:
  HistoryChecker() { Add({.kind = Kind::kConnected, .replica = "a", .seed = kSeed}); }

  // Replicas a and b commit a step with one batch each.
  void Commit(int64_t batch_of_a, int64_t batch_of_b, double divisor = 2) {
    std::vector<double> gradient(weights_.size());
    for (const auto& [name, batch] : {std::pair("a", batch_of_a), std::pair("b", batch_of_b)}) {
      Add({.kind = Kind::kBegan, .replica = name, .batches = {batch}});
      model_.Accumulate(weights_, batch, 0, gradient);
    }
    for (double& element : gradient) element /= divisor;
    Model::Descend(gradient, weights_);
    for (const char* name : {"a", "b"}) Add({.kind = Kind::kCommitted, .replica = name});
    ++step_;
  }

  void Add(Event event) {
    event.epoch = epoch_;
    event.step = event.counter = step_;
    event.participants = 2;
    event.contributing = true;
    event.primary = event.replica == "a";
    event.hash = HashOf(weights_);
    event.probe = ProbeOf(weights_);
    events_.push_back(Event::Parse(event.ToString()).value());
  }

  std::vector<std::string> Faults(const Allowances& allowances = {}) {
    return CheckHistory(events_, model_, allowances);
  }

  static constexpr uint64_t kSeed = 7;
  const Model model_;
  std::vector<double> weights_ = model_.InitialWeights(kSeed);
  int64_t epoch_ = 1;
  int64_t step_ = 0;
  std::vector<Event> events_;
};

TEST_F(HistoryChecker, AcceptsARightHistory) {
  Commit(0, 1);
  Commit(2, 3);
  EXPECT_THAT(Faults(), IsEmpty());
}

TEST_F(HistoryChecker, FindsTwoVerdicts) {
  Commit(0, 1);
  events_.back().kind = Kind::kAborted;
  EXPECT_THAT(Faults(), Contains(HasSubstr("heard false")));
}

TEST_F(HistoryChecker, DoesNotTakeADroppedRanksNextRoundForTheCommittedOne) {
  Commit(0, 1);
  events_.back().kind = Kind::kAborted;
  Event next_round = events_[2];
  next_round.batches = {3};
  events_.push_back(next_round);
  EXPECT_THAT(Faults({.failover = true}), IsEmpty());
  EXPECT_THAT(Faults(), Contains(HasSubstr("heard false")));
}

TEST_F(HistoryChecker, FindsUnequalWeights) {
  Commit(0, 1);
  ++events_.back().hash;
  EXPECT_THAT(Faults(), Contains(HasSubstr("differ from its lane's")));
}

TEST_F(HistoryChecker, FindsAWrongDivisor) {
  Commit(0, 1, /*divisor=*/3);
  EXPECT_THAT(Faults(), Contains(HasSubstr("a single process gets")));
}

TEST_F(HistoryChecker, FindsABatchUsedTwice) {
  Commit(0, 1);
  Commit(1, 2);
  EXPECT_THAT(Faults(), Contains(HasSubstr("batch 1 again")));
}

TEST_F(HistoryChecker, FindsABatchPassedOver) {
  Commit(0, 1);
  Commit(3, 4);
  EXPECT_THAT(Faults(), Contains(HasSubstr("batch 2 was passed over")));
}

TEST_F(HistoryChecker, FindsATornState) {
  Commit(0, 1);
  events_[1].counter = -1;
  EXPECT_THAT(Faults(), Contains(HasSubstr("counters")));
}

TEST_F(HistoryChecker, FindsWeightsChangedBetweenSteps) {
  Commit(0, 1);
  weights_[0] += 1;
  Commit(2, 3);
  EXPECT_THAT(Faults(), Contains(HasSubstr("no commit or seed gives its weights")));
}

TEST_F(HistoryChecker, FindsASecondHistoryUnlessItIsAllowed) {
  Commit(0, 1);
  weights_ = model_.InitialWeights(kSeed);
  step_ = 0;
  ++epoch_;
  Commit(0, 1);
  EXPECT_THAT(Faults(), Contains(HasSubstr("does not follow the last commit")));
  EXPECT_THAT(Faults({.rollbacks = 1}), IsEmpty());
}

}  // namespace
}  // namespace lightship::test
