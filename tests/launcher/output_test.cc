// All that the launcher measures and shows.

#include <gmock/gmock.h>

#include <algorithm>

#include "server/launcher/display.h"
#include "server/launcher/line_splitter.h"
#include "server/launcher/report.h"
#include "server/launcher/run_stats.h"

namespace lightship::launcher {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using Kind = protocol::Event::Kind;
using Phase = Supervisor::Phase;
using Role = protocol::ReplicaStatus::Role;

// A job that has run for a while in epoch 1, at 10 ms a step.
class RunStatsTest : public testing::Test {
 protected:
  RunStatsTest() { Steps(20, 1); }

  void Commit(Duration after, uint64_t epoch) {
    timeline.OnEvent({.kind = Kind::kCommitted, .epoch = epoch}, now += after);
  }
  void Steps(int count, uint64_t epoch) {
    for (int i = 0; i < count; ++i) Commit(10ms, epoch);
  }
  void Heal(const std::string& replica, uint64_t epoch) {
    timeline.OnEvent({.kind = Kind::kHealed, .replica = replica, .epoch = epoch}, now);
  }

  RunStats timeline;
  const KillCosts& costs = timeline.costs();
  Time now;
};

TEST_F(RunStatsTest, AKillAndItsRejoinEachCostTheirPauseLessAStep) {
  timeline.OnKill("b", now + 4ms);
  Commit(35ms, 2);
  EXPECT_THAT(costs.pauses, ElementsAre(35ms));
  EXPECT_THAT(costs.losses, ElementsAre(25ms));
  EXPECT_THAT(timeline.TakeNotes(), ElementsAre("training goes on; killing b cost 25 ms"));
  Steps(10, 2);
  Heal("c", 3);
  EXPECT_THAT(costs.rejoin_losses, IsEmpty());
  Heal("b", 3);
  Commit(50ms, 4);
  EXPECT_THAT(costs.rejoin_losses, ElementsAre(40ms));
  EXPECT_THAT(costs.absences, ElementsAre(181ms));
}

TEST_F(RunStatsTest, ACommitThatTheVictimHadVotedForDoesNotHideTheCost) {
  timeline.OnKill("b", now + 9ms);
  Commit(10ms, 1);
  EXPECT_THAT(costs.losses, IsEmpty());
  Commit(60ms, 2);
  EXPECT_THAT(costs.losses, ElementsAre(50ms));
}

TEST_F(RunStatsTest, AnOverlappedHealCountsItsOwnStep) {
  timeline.OnKill("b", now);
  Steps(5, 2);
  Heal("b", 3);
  Commit(30ms, 3);
  Commit(15ms, 4);
  EXPECT_THAT(costs.rejoin_losses, ElementsAre(25ms));
}

TEST_F(RunStatsTest, WaitingForTheVictimIsCountedOnce) {
  timeline.OnKill("b", now);
  Heal("b", 2);
  Commit(900ms, 3);
  EXPECT_THAT(costs.losses, ElementsAre(890ms));
  EXPECT_THAT(costs.rejoin_losses, ElementsAre(0ms));
}

TEST_F(RunStatsTest, OnlyAKillsOwnConsequencesAreNoNews) {
  const protocol::Event lost = {.kind = Kind::kLost, .replica = "b"};
  timeline.OnKill("b", now);
  EXPECT_TRUE(timeline.FollowsFromKill(lost));
  EXPECT_TRUE(timeline.FollowsFromKill({.kind = Kind::kAborted, .epoch = 1}));
  EXPECT_FALSE(timeline.FollowsFromKill({.kind = Kind::kAborted, .epoch = 2}));
  EXPECT_FALSE(timeline.FollowsFromKill({.kind = Kind::kLost, .replica = "c"}));
  Steps(1, 2);
  EXPECT_FALSE(timeline.FollowsFromKill(lost));
}

TEST_F(RunStatsTest, SpeedFallsWhileNothingCommits) {
  EXPECT_DOUBLE_EQ(timeline.StepsPerSecond(now + 9ms), 100);
  EXPECT_LT(timeline.StepsPerSecond(now + 2s), 10);
}

TEST(Summary, GivesTheCostsAndOwnsUpToKillsThatWereNotMeasured) {
  const KillCosts costs = {.kills = 4,
                           .pauses = {30ms, 12ms, 15ms},
                           .losses = {20ms, 2ms, 5ms},
                           .rejoin_losses = {8ms},
                           .absences = {1500ms}};
  EXPECT_THAT(SummaryLines({true, 500, 6s, 10ms, 3, costs}),
              ElementsAre("finished:             500 steps in 6 s", "typical step:         10 ms",
                          "kills:                4", "restarts:             3",
                          HasSubstr("median 15 ms, worst 30 ms"),
                          HasSubstr("time lost per kill:   median 5 ms, worst 20 ms"),
                          HasSubstr("time lost per rejoin: median 8 ms"), HasSubstr("1.5 s"),
                          HasSubstr("not measured:         1 kill")));
}

TEST(LineSplitter, JoinsPiecesAndKnowsEveryLineEnd) {
  LineSplitter splitter;
  EXPECT_THAT(splitter.Feed("on"), IsEmpty());
  EXPECT_THAT(splitter.Feed("e\n\ntwo\r"), ElementsAre("one", "", "two"));
  EXPECT_THAT(splitter.Feed("\n\r10%\r20%"), ElementsAre("10%"));
  EXPECT_THAT(splitter.Finish(), ElementsAre("20%"));
  EXPECT_THAT(splitter.Finish(), IsEmpty());
}

TEST(LineSplitter, LeavesNothingThatATerminalWouldObey) {
  EXPECT_THAT(LineSplitter().Feed("\x1b[1;31mred\x1b[0m\tcafé \x1b[2J\x1b]0;title\a\xff\n"),
              ElementsAre(R"(red     café \x1b[2J\x1b]0;title\x07\xff)"));
}

TEST(LineSplitter, CutsAnEndlessLineBetweenCharacters) {
  std::string input;
  while (input.size() < 3 * LineSplitter::kLongestLine) input += "€";
  std::string output;
  for (const std::string& piece : LineSplitter().Feed(input + "\n")) {
    EXPECT_LE(piece.size(), LineSplitter::kLongestLine);
    output += piece;
  }
  EXPECT_EQ(output, input);
}

Progress At(uint64_t step) {
  return {.step = step,
          .steps_per_second = 98.54,
          .loss = 0.41,
          .kills = 1,
          .replicas = {ViewOf(0, Phase::kRunning, {.role = Role::kContributing}),
                       ViewOf(1, Phase::kBackingOff, {}),
                       ViewOf(2, Phase::kRunning, {.role = Role::kContributing})}};
}

TEST(Display, PlainProgressIsRareAndOnlyWhenSomethingChanged) {
  Display display({}, Time());
  for (int i = 0; i < 1000; ++i) display.Update(At(std::min(i, 250)), Time() + i * 10ms);
  EXPECT_EQ(
      display.Take().screen,
      "   2.0s  step 200, 98.5 steps/s, loss 0.4100, 1 kill; training: a and c; restarting: b\n"
      "   4.0s  step 250, 98.5 steps/s, loss 0.4100, 1 kill; training: a and c; restarting: b\n");
}

TEST(Display, AHealShowsItsProgressAlthoughTheStepStands) {
  const auto healing = [](uint64_t done, bool rolling) {
    const protocol::HealStatus heal = {
        .done = done, .total = 2'000'000, .bytes_per_second = 1e5, .left = 9500ms};
    return Progress{
        .step = 7,
        .replicas = {ViewOf(0, Phase::kRunning, {.role = Role::kHotSpare}),
                     ViewOf(1, Phase::kRunning,
                            {.role = Role::kHealing, .rolling = rolling, .heal = heal})}};
  };
  Display plain({}, Time());
  plain.Update(healing(500'000, /*rolling=*/false), Time() + 2s);
  plain.Update(healing(1'999'999, /*rolling=*/false), Time() + 4s);
  EXPECT_EQ(
      plain.Take().screen,
      "   2.0s  step 7; hot spare: a; healing: b; heal of b: 25% of 2 MB, 100 kB/s, 10 s left\n"
      "   4.0s  step 7; hot spare: a; healing: b; heal of b: 99% of 2 MB, 100 kB/s, 10 s left\n");

  Display live({.live = true}, Time());
  live.Update(healing(500'000, /*rolling=*/true), Time());
  EXPECT_THAT(live.Take().screen,
              HasSubstr("b: rolling in     \nheal of b: 25% of 2 MB, 100 kB/s, 10 s left\n"
                        "\x1b[?7h\r\x1b[4A"));
}

TEST(Notes, AHealGivesItsFiguresIfTheyAreFinal) {
  protocol::Event event = {
      .kind = Kind::kHealed, .text = "b was healed", .elapsed = 2s, .bytes = 16'000};
  EXPECT_EQ(NoteFor(event), "b was healed");
  event.total_bytes = 67'000'000;
  EXPECT_EQ(NoteFor(event), "b was healed: 16 kB of 67 MB in 2 s, 8 kB/s");
}

TEST(Display, AStormOfNotesIsCounted) {
  Display display({}, Time());
  for (int i = 0; i < Display::kNotesPerSecond + 7; ++i) display.Note("abort", Time());
  display.Note("calm\x1b", Time() + 1s);
  const std::string text = display.Take().screen;
  EXPECT_EQ(std::ranges::count(text, '\n'), Display::kNotesPerSecond + 2);
  EXPECT_THAT(text, testing::EndsWith("(7 more events not shown)\n   1.0s  calm\\x1b\n"));
}

TEST(Display, ThePanelStaysBelowTheLinesAndGoesAtTheEnd) {
  Display display({.live = true}, Time());
  display.Note("killed b", Time());
  display.Update(At(7), Time() + 3s);
  display.Take();
  EXPECT_EQ(display.Take().screen, "");

  display.Output("a", "hello");
  const Display::Text text = display.Take();
  EXPECT_EQ(text.screen,
            "\r\x1b[J[a] hello\n\x1b[?7l\nstep 7, 98.5 steps/s, loss 0.4100, 1 kill\n"
            "a: training       b: restarting     c: training       \n"
            "3 s ago: killed b\x1b[?7h\r\x1b[3A");
  EXPECT_EQ(text.plain, "[a] hello\n");

  display.Finish({"bye"}, Time() + 4s);
  EXPECT_EQ(display.Take().screen, "\r\x1b[J\nbye\n");
}

TEST(Display, ColourStaysOutOfTheLog) {
  Display display({.live = true, .colour = true}, Time());
  display.Output("a", "hello");
  const Display::Text text = display.Take();
  EXPECT_THAT(text.screen, HasSubstr("\x1b[36m[a]"));
  EXPECT_THAT(text.plain, Not(HasSubstr("\x1b")));
}

}  // namespace
}  // namespace lightship::launcher
