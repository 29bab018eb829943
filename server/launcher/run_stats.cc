#include "server/launcher/run_stats.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"

namespace lightship::launcher {
namespace {

// How many commits the rates cover: enough for a steady figure, and few enough to follow a change
// in the quorum's size.
constexpr size_t kWindow = 64;

template <typename T>
void Remember(std::deque<T>& window, const T& value) {
  if (window.size() == kWindow) window.pop_front();
  window.push_back(value);
}

}  // namespace

Duration Median(std::vector<Duration> values) {
  if (values.empty()) return {};
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void RunStats::OnEvent(const protocol::Event& event, Time at) {
  using Kind = protocol::Event::Kind;
  epoch_ = std::max(epoch_, event.epoch);
  if (event.kind == Kind::kCommitted) OnCommit(event.epoch, at);
  if (event.kind == Kind::kHealed) OnHealed(event.replica, event.epoch);
}

void RunStats::OnKill(const std::string& replica, Time at) {
  ++costs_.kills;
  if (recent_.empty()) return;
  std::erase_if(victims_, [&](const Victim& v) { return v.replica == replica && !v.kill; });
  // The victim may have voted already, so the next commit of this epoch proves nothing.
  victims_.push_back(
      {.replica = replica, .killed = at, .kill = Pause{recent_.back(), epoch_, TypicalStep()}});
}

bool RunStats::FollowsFromKill(const protocol::Event& event) const {
  using Kind = protocol::Event::Kind;
  return std::ranges::any_of(victims_, [&](const Victim& victim) {
    if (!victim.kill) return false;
    return (event.kind == Kind::kLost && event.replica == victim.replica) ||
           (event.kind == Kind::kAborted && event.epoch == victim.kill->epoch);
  });
}

void RunStats::OnCommit(uint64_t epoch, Time at) {
  const Commit last = recent_.empty() ? Commit{} : recent_.back();
  if (last.count > 0 && last.epoch == epoch) Remember(steady_gaps_, at - last.at);
  Remember(recent_, {at, epoch, last.count + 1});
  for (auto victim = victims_.begin(); victim != victims_.end();) {
    victim = Settle(*victim) ? victims_.erase(victim) : victim + 1;
  }
}

void RunStats::OnHealed(const std::string& replica, uint64_t epoch) {
  for (Victim& victim : victims_) {
    if (victim.replica != replica || victim.healed) continue;
    victim.healed = epoch;
    // If the job had to wait for the victim, the kill's pause has the heal in it.
    if (!victim.kill) victim.rejoin = Pause{recent_.back(), epoch, TypicalStep()};
  }
}

bool RunStats::Settle(Victim& victim) {
  const Commit& latest = recent_.back();
  if (victim.kill && latest.epoch > victim.kill->epoch) {
    costs_.pauses.push_back(latest.at - victim.kill->from.at);
    costs_.losses.push_back(Loss(*victim.kill));
    notes_.push_back(absl::StrCat("training goes on; killing ", victim.replica, " cost ",
                                  base::FormatDuration(costs_.losses.back())));
    victim.kill.reset();
  }
  if (!victim.healed || latest.epoch <= *victim.healed) return false;
  costs_.rejoin_losses.push_back(victim.rejoin ? Loss(*victim.rejoin) : Duration::zero());
  costs_.absences.push_back(latest.at - victim.killed);
  return true;
}

Duration RunStats::Loss(const Pause& pause) const {
  const Commit& latest = recent_.back();
  const auto steps = static_cast<Duration::rep>(latest.count - pause.from.count);
  return std::max(latest.at - pause.from.at - steps * pause.typical_step, Duration::zero());
}

double RunStats::StepsPerSecond(Time now) const {
  if (recent_.size() < 2) return 0;
  // A step that is under way slows the figure only once it is overdue.
  const Time end = std::max(recent_.back().at, now - TypicalStep());
  const double seconds = InSeconds(end - recent_.front().at);
  return seconds > 0 ? static_cast<double>(recent_.size() - 1) / seconds : 0;
}

Duration RunStats::TypicalStep() const {
  return Median({steady_gaps_.begin(), steady_gaps_.end()});
}

std::vector<std::string> RunStats::TakeNotes() { return std::exchange(notes_, {}); }

}  // namespace lightship::launcher
