#include "server/launcher/report.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lib/base/text.h"
#include "lib/protocol/common/heal_text.h"

namespace lightship::launcher {
namespace {

using Role = protocol::ReplicaStatus::Role;
using Participation = ReplicaView::Participation;

std::string Spread(const std::vector<Duration>& values) {
  return absl::StrCat("median ", base::FormatDuration(Median(values)), ", worst ",
                      base::FormatDuration(std::ranges::max(values)));
}

}  // namespace

std::string Count(uint64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

ReplicaView ViewOf(int replica, Supervisor::Phase phase, const protocol::ReplicaStatus& status) {
  using Phase = Supervisor::Phase;
  const std::string name = ReplicaName(replica);
  if (phase == Phase::kBackingOff) return {name, "restarting", Participation::kOut};
  if (phase == Phase::kStopping) return {name, "stopping", Participation::kOut};
  if (phase == Phase::kDone) return {name, "ended", Participation::kOut};
  switch (status.role) {
    case Role::kContributing:
      return {name, "training", Participation::kIn};
    case Role::kHealing:
      return {name, status.rolling ? "rolling in" : "healing", Participation::kJoining,
              status.heal ? protocol::DescribeHealSoFar(*status.heal) : ""};
    case Role::kHotSpare:
      return {name, "hot spare", Participation::kIn};
    case Role::kWaiting:
      return {name, "waiting", Participation::kJoining};
    case Role::kHeldBack:
      return {name, "held back", Participation::kOut};
    case Role::kStarting:
      return {name, "starting", Participation::kJoining};
    case Role::kGone:
      break;
  }
  return {name, "not connected", Participation::kOut};
}

std::string ProgressFigures(const Progress& progress) {
  std::string text = absl::StrCat("step ", progress.step);
  if (const double speed = progress.steps_per_second; speed >= 100) {
    absl::StrAppendFormat(&text, ", %.0f steps/s", speed);
  } else if (speed > 0) {
    absl::StrAppendFormat(&text, ", %.3g steps/s", speed);
  }
  if (progress.loss) absl::StrAppendFormat(&text, ", loss %#.4g", *progress.loss);
  if (progress.kills > 0) absl::StrAppend(&text, ", ", Count(progress.kills, "kill"));
  return text;
}

std::string ReplicasByActivity(const Progress& progress) {
  std::map<std::pair<Participation, std::string>, std::vector<std::string>> groups;
  for (const ReplicaView& replica : progress.replicas) {
    groups[{replica.participation, replica.activity}].push_back(replica.name);
  }
  return absl::StrJoin(groups, "; ", [](std::string* out, const auto& group) {
    absl::StrAppend(out, group.first.second, ": ", base::ListOf(group.second));
  });
}

std::vector<std::string> HealLines(const Progress& progress) {
  constexpr size_t kMostLines = 3;
  std::vector<std::string> lines;
  for (const ReplicaView& replica : progress.replicas) {
    if (replica.heal.empty() || lines.size() == kMostLines) continue;
    lines.push_back(absl::StrCat("heal of ", replica.name, ": ", replica.heal));
  }
  return lines;
}

std::optional<std::string> NoteFor(const protocol::Event& event) {
  using Kind = protocol::Event::Kind;
  switch (event.kind) {
    case Kind::kLeading:
    case Kind::kArrived:
    case Kind::kFormed:
    case Kind::kCommitted:
    case Kind::kInherited:
      return std::nullopt;
    default:
      return protocol::TextWithFigures(event);
  }
}

std::vector<std::string> SummaryLines(const Summary& summary) {
  const KillCosts& costs = summary.costs;
  std::vector<std::string> lines;
  const auto add = [&](const char* label, const auto&... value) {
    lines.push_back(absl::StrFormat("%-22s%s", label, absl::StrCat(value...)));
  };
  add(summary.succeeded ? "finished:" : "ended after:", Count(summary.steps, "step"), " in ",
      base::FormatDuration(summary.elapsed));
  if (summary.typical_step > Duration::zero()) {
    add("typical step:", base::FormatDuration(summary.typical_step));
  }
  add("kills:", costs.kills);
  add("restarts:", summary.restarts);
  if (!costs.losses.empty()) {
    add("pause at a kill:", Spread(costs.pauses), " (from commit to commit)");
    add("time lost per kill:", Spread(costs.losses), " (the pause, less a typical step)");
  }
  if (!costs.absences.empty()) {
    add("time lost per rejoin:", Spread(costs.rejoin_losses), " (likewise, around the heal)");
    add("victim away for:", Spread(costs.absences));
  }
  if (const size_t open = costs.kills - costs.losses.size(); open > 0) {
    add("not measured:", Count(open, "kill"), " with no later quorum's commit");
  }
  return lines;
}

}  // namespace lightship::launcher
