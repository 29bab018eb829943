#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"

namespace lightship::launcher {

// What the kills cost the job. Each list has an entry for each kill that the job recovered from.
struct KillCosts {
  int kills = 0;
  // From the last commit before the kill to the first one of a later epoch.
  std::vector<Duration> pauses;
  // That pause, less a typical step for each commit in it.
  std::vector<Duration> losses;
  // The same measure around the heal that brought the victim back.
  std::vector<Duration> rejoin_losses;
  // From the kill to the first commit after that heal.
  std::vector<Duration> absences;
};

// Works out the job's speed and the cost of each kill from the times of the lighthouse's events.
class RunStats {
 public:
  void OnEvent(const protocol::Event& event, Time at);
  void OnKill(const std::string& replica, Time at);

  // Whether the event only repeats what a kill implies: the victim's loss, or the step's abort.
  bool FollowsFromKill(const protocol::Event& event) const;

  // The rate over the latest commits. It falls while the next commit is overdue.
  double StepsPerSecond(Time now) const;
  // The median of the latest gaps between commits of one epoch, or 0 if there was none.
  Duration TypicalStep() const;
  const KillCosts& costs() const { return costs_; }

  // Lines for the user since the last call.
  std::vector<std::string> TakeNotes();

 private:
  struct Commit {
    Time at;
    uint64_t epoch = 0;
    uint64_t count = 0;  // Unlike the step, it never goes back.
  };

  // An interruption of training, which lasts until an epoch after `epoch` commits.
  struct Pause {
    Commit from;
    uint64_t epoch = 0;
    Duration typical_step{};
  };

  struct Victim {
    std::string replica;
    Time killed;
    std::optional<Pause> kill;
    // The epoch that healed it.
    std::optional<uint64_t> healed;
    std::optional<Pause> rejoin;
  };

  void OnCommit(uint64_t epoch, Time at);
  void OnHealed(const std::string& replica, uint64_t epoch);
  // Returns true when there is nothing more to learn about the victim.
  bool Settle(Victim& victim);
  Duration Loss(const Pause& pause) const;

  uint64_t epoch_ = 0;
  std::deque<Commit> recent_;
  std::deque<Duration> steady_gaps_;
  std::vector<Victim> victims_;
  KillCosts costs_;
  std::vector<std::string> notes_;
};

// For an even count, the upper of the two middle values. 0 if there are no values.
Duration Median(std::vector<Duration> values);

}  // namespace lightship::launcher
