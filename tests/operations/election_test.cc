// Several lighthouses on one store, with a clock that the test moves.

#include "lib/protocol/lighthouse/election.h"

#include <gmock/gmock.h>

#include <list>

#include "absl/strings/str_cat.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/standby_list.h"

namespace lightship::protocol {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::ElementsAre;

class SharedStore : public testing::Test {
 protected:
  struct Seat {
    Seat(const std::string& address, uint64_t id)
        : config{.address = address, .lease = seconds(10), .random = [id] { return id; }} {}

    LighthouseConfig config;
    Effects effects;
    Election election{config, effects};
    StandbyList standbys{config.address, config.lease};
    bool frozen = false;
    bool cut_off = false;
  };

  Seat& Add(const std::string& address) {
    Seat& seat = seats_.emplace_back(address, ++versions_);
    Pass(milliseconds(100));
    return seat;
  }

  void Pass(Duration time) {
    for (const Time end = now_ + time; now_ < end; now_ += LighthouseConfig().tick) {
      for (Seat& seat : seats_) {
        if (seat.frozen) continue;
        seat.election.Tick(now_);
        for (const StoreRequest& request : std::exchange(seat.effects, {}).store_requests) {
          seat.election.OnStoreReply(Perform(seat, request), now_);
        }
        if (const auto request = seat.standbys.Tick(seat.election.term() != 0, now_)) {
          seat.standbys.OnStoreReply(Perform(seat, *request), now_);
        }
      }
    }
  }

  StoreReply Perform(const Seat& seat, const StoreRequest& request) {
    if (seat.cut_off) return absl::UnavailableError("down");
    Versioned& stored = records_[request.key];
    if (!request.value) return stored;
    if (stored.version != request.expected_version) return absl::AbortedError("changed");
    return stored = {*request.value, absl::StrCat(++versions_)};
  }

  Time now_;
  uint64_t versions_ = 0;
  std::map<std::string, Versioned> records_;
  std::list<Seat> seats_;
};

TEST_F(SharedStore, ALeaderThatGivesWayLeadsUntilAnotherDoes) {
  Seat& a = Add("a");
  a.election.GiveWay();
  Pass(seconds(30));
  EXPECT_EQ(a.election.term(), 1);
  EXPECT_FALSE(a.election.lapsed(now_));
  const Seat& b = Add("b");
  Pass(milliseconds(200));
  EXPECT_EQ(b.election.term(), 2);
  EXPECT_FALSE(a.election.may_lead());
}

TEST_F(SharedStore, AStandbyThatIsStoppingDoesNotTakeOver) {
  Seat& a = Add("a");
  Seat& b = Add("b");
  a.election.GiveWay();
  b.election.GiveWay();
  Pass(seconds(30));
  EXPECT_EQ(a.election.term(), 1);
  EXPECT_FALSE(b.election.may_lead());
}

TEST_F(SharedStore, AnOutageOfTheStoreForEverybodyMovesNoLeader) {
  Seat& a = Add("a");
  Seat& b = Add("b");
  a.cut_off = b.cut_off = true;
  Pass(seconds(60));
  b.cut_off = false;
  Pass(seconds(3));
  a.cut_off = false;
  Pass(seconds(30));
  EXPECT_EQ(a.election.term(), 1);
  a.frozen = true;
  Pass(seconds(11));
  EXPECT_EQ(b.election.term(), 2);
}

TEST_F(SharedStore, TheLeaderKnowsItsStandbysForAsLongAsTheyLive) {
  records_["standbys"] = {"damaged", "0"};
  const Seat& a = Add("a");
  Seat& b = Add("b");
  Add("c");
  Pass(seconds(3));
  for (int i = 0; i < 300; ++i) {
    ASSERT_THAT(a.standbys.lighthouses(), ElementsAre("a", "b", "c")) << i;
    Pass(seconds(1));
  }
  b.frozen = true;
  Pass(seconds(125));
  EXPECT_THAT(a.standbys.lighthouses(), ElementsAre("a", "c"));
  for (int i = 0; i < 20; ++i) Add(absl::StrCat("more", i));
  Pass(seconds(3));
  EXPECT_EQ(a.standbys.lighthouses().size(), 1 + kMaxStandbys);
}

}  // namespace
}  // namespace lightship::protocol
