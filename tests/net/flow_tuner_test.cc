#include "lib/net/flow_tuner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace lightship::net {
namespace {

using namespace std::chrono_literals;

// A link of 125 MB/s that a sender keeps busy.
class Tuning : public testing::Test {
 protected:
  Tuning() { tuner_.SetMost(16); }

  // Sends for that long. Returns the share of the time for which each number of flows was in use.
  std::map<int, double> Send(Duration length) {
    constexpr Duration kTick = 20ms;
    std::map<int, double> shares;
    for (Duration time{}; time < length; time += kTick) {
      shares[tuner_.flows()] += 1.0 / static_cast<double>(length / kTick);
      const double fill =
          std::min(receiver_takes_, static_cast<double>(tuner_.flows()) / flows_to_fill_);
      const double luck = std::uniform_real_distribution(1 - noise_, 1 + noise_)(random_);
      tuner_.Observe({.bytes = static_cast<uint64_t>(2.5e6 * fill * luck),
                      .busy = kTick,
                      .round_trip = round_trip_});
    }
    return shares;
  }

  FlowTuner tuner_{1};
  int flows_to_fill_ = 1;
  double receiver_takes_ = 1;  // This share of the link's rate at most.
  double noise_ = 0;
  Duration round_trip_{};
  std::mt19937 random_{1};
};

TEST_F(Tuning, KeepsToOneFlowThatFillsTheLinkAndTriesTwoEverMoreRarely) {
  noise_ = 0.15;
  EXPECT_EQ(Send(1min).rbegin()->first, 2);
  EXPECT_GT(Send(1h)[1], 0.995);
  EXPECT_EQ(tuner_.settled(), 1);
}

TEST_F(Tuning, DoublesUntilTheLinkIsFullAndStaysThere) {
  flows_to_fill_ = 8;
  noise_ = 0.15;
  Send(2s);
  EXPECT_EQ(tuner_.settled(), 8);
  EXPECT_GT(Send(10min)[8], 0.98);
}

TEST_F(Tuning, GivesBackFlowsThatNoLongerHelpAndTakesThemAgain) {
  for (const int needed : {8, 2, 16, 1}) {
    flows_to_fill_ = needed;
    Send(20min);
    EXPECT_EQ(tuner_.settled(), needed);
  }
}

TEST_F(Tuning, GivesNothingBackWhileTheReceiverIsHeldUp) {
  flows_to_fill_ = 8;
  Send(3s);
  receiver_takes_ = 0.5;
  Send(5min);
  EXPECT_EQ(tuner_.settled(), 8);
}

TEST_F(Tuning, SoonTriesAgainIfTheReceiverSpoiledATry) {
  flows_to_fill_ = 8;
  receiver_takes_ = 0.5;
  Send(1500ms);
  EXPECT_EQ(tuner_.settled(), 4);
  receiver_takes_ = 1;
  Send(1500ms);
  EXPECT_EQ(tuner_.settled(), 8);
}

TEST_F(Tuning, KeepsToItsLimitEvenIfThatFalls) {
  flows_to_fill_ = 100;
  tuner_.SetMost(11);
  EXPECT_EQ(Send(1min).rbegin()->first, 11);
  tuner_.SetMost(3);
  EXPECT_EQ(Send(1min).rbegin()->first, 3);
  EXPECT_EQ(tuner_.settled(), 3);
}

TEST_F(Tuning, StartsFromWhatAnEarlierOneFound) {
  flows_to_fill_ = 8;
  tuner_ = FlowTuner(8);
  tuner_.SetMost(16);
  EXPECT_EQ(Send(900ms).size(), 1);
  EXPECT_EQ(tuner_.flows(), 8);
}

TEST_F(Tuning, MeasuresForLongerOverALongRoundTrip) {
  round_trip_ = 100ms;
  EXPECT_EQ(Send(1500ms).size(), 1);
  EXPECT_EQ(Send(500ms).size(), 2);
}

TEST_F(Tuning, DoesNotJudgeByBytesThatWereQueuedBeforeTheChange) {
  tuner_.Observe({.queued = 50'000'000});
  EXPECT_EQ(Send(500ms).size(), 1);
  EXPECT_EQ(Send(200ms).size(), 2);
}

TEST_F(Tuning, DoesNotJudgeByAFewBytes) {
  for (int step = 0; step < 1000; ++step) tuner_.Observe({.bytes = 100, .busy = 40ms});
  EXPECT_EQ(tuner_.flows(), 1);
}

}  // namespace
}  // namespace lightship::net
