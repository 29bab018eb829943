#include "lib/protocol/lighthouse/leaving.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/protocol/lighthouse/planner.h"

namespace lightship::protocol {

bool Holders::contains(const Replica& replica) const {
  if (!job_.roster.eligible(replica) || job_.record().finished()) return false;
  // After an unknown ending nobody can prove that it has the last commit.
  if (ending_.ending().kind() == v1::Ending::KIND_UNKNOWN) return false;
  const v1::Plan& plan = job_.plan();
  if (replica.ready) {
    const std::optional<v1::Position> position = PositionOf(replica);
    return position && job_.record().has_plan() && position->lineage() == plan.lineage() &&
           position->step() == StepAfter(plan, ending_.commits());
  }
  return job_.members.survives(&replica) &&
         replica.member < HoldersAfter(plan, ending_.commits()) &&
         std::ranges::count(ending_.ending().diverged(), replica.name) == 0;
}

bool Holders::MayTakeOver(const Replica& replica) const {
  // One that has asked to join before and has lost a rank since will not ask again.
  const bool alive = replica.introduced ? replica.whole() : replica.any_alive();
  const bool allowed = !job_.roster.cordoned(replica) || job_.members.survives(&replica);
  return alive && allowed && !replica.drain && job_.roster.eligible(replica) && !contains(replica);
}

const Replica* Holders::FindKeeper() const {
  const Replica* keeper = nullptr;
  for (const auto& [name, replica] : job_.roster.replicas()) {
    if (!contains(replica)) continue;
    if (!replica.drain) return nullptr;
    if (keeper == nullptr) keeper = &replica;
  }
  if (keeper == nullptr || (!HasSuccessor() && job_.now() >= job_.all_known_at)) return nullptr;
  return job_.now() < keeper->leave_by || SuccessorIsReady(/*even_if_held=*/false) ? keeper
                                                                                   : nullptr;
}

bool Holders::HasSuccessor() const {
  return std::ranges::any_of(job_.roster.replicas(),
                             [&](const auto& entry) { return MayTakeOver(entry.second); });
}

bool Holders::SuccessorIsReady(bool even_if_held) const {
  return std::ranges::any_of(job_.roster.replicas(), [&](const auto& entry) {
    const Replica& replica = entry.second;
    return (replica.ready || job_.members.survives(&replica)) && MayTakeOver(replica) &&
           (even_if_held || !replica.reputation.held(job_.now()));
  });
}

v1::PastEpoch EndingSoFar(const JobView& job) {
  v1::PastEpoch ending;
  ending.set_commits(job.commits());
  if (job.ending() != nullptr) *ending.mutable_ending() = job.ending()->ending();
  return ending;
}

bool DrainIsDue(const JobView& job) {
  const auto leavers = std::ranges::count_if(job.members.replicas(), [](const Replica* member) {
    return member != nullptr && member->drain;
  });
  if (leavers != 1) return leavers > 1;
  v1::PastEpoch ending;
  ending.set_commits(job.commits() + 1);
  const Holders holders(job, ending);
  return holders.FindKeeper() == nullptr || holders.SuccessorIsReady(/*even_if_held=*/true);
}

std::string DescribeStateLost(const JobView& job, const std::vector<Replica*>& leavers,
                              bool drained) {
  const v1::PastEpoch ending = EndingSoFar(job);
  const Holders holders(job, ending);
  if (job.step() == 0 || (drained && holders.FindKeeper() != nullptr && holders.HasSuccessor())) {
    return "";
  }
  std::vector<const Replica*> last;
  for (const auto& [name, replica] : job.roster.replicas()) {
    if (!holders.contains(replica)) continue;
    if (std::ranges::count(leavers, &replica) > 0) {
      last.push_back(&replica);
    } else if (!replica.drain) {
      return "";
    }
  }
  if (last.empty()) return "";
  return absl::StrCat("only ", NamesOf(last), last.size() == 1 ? " has" : " have",
                      " the state of step ", job.step(),
                      drained ? ", and no other replica is there to take it" : "",
                      ", so whatever is not in a checkpoint is lost");
}

Finish JudgeFinish(const JobView& job, RankRef rank) {
  const v1::Report& report = *rank.state().report;
  const v1::Position& position = report.position();
  const std::optional<v1::Dismissal>& dismissal = rank.replica->dismissal;
  if (!report.finished() || job.finishing || job.roster.closed(rank.state()) ||
      (dismissal && dismissal->kind() == v1::Dismissal::KIND_FINISHED) || position.damaged() ||
      !job.record().has_plan() || position.lineage() != job.plan().lineage() ||
      position.step() < job.step()) {
    return {};
  }
  Finish finish{Finish::Kind::kCompletes};
  if (!report.has_until()) return finish;
  const bool only_healed = rank.replica->unproven;
  const auto stale = [&](const std::string& others) {
    const std::string& name = rank.replica->name;
    return Finish{Finish::Kind::kStale,
                  absl::StrCat(name, " trains until step ", report.until(), ", and ", others,
                               ", so the job goes on without ", name, " from step ", job.step(),
                               ". Give every replica the same number of steps")};
  };
  for (const Replica* other : job.members.replicas()) {
    if (!job.members.survives(other) || other == rank.replica || other->dismissal) continue;
    const v1::Report* theirs = other->ranks[rank.rank].report.get();
    if (theirs == nullptr) {
      finish.kind = Finish::Kind::kUndecided;
      continue;
    }
    const bool holds = other->member < HoldersAfter(job.plan(), job.commits());
    // A loop with no last step ends with the first that has one, if that has trained up to it.
    const bool longer = theirs->has_until() ? theirs->until() > report.until()
                                            : position.step() > report.until() || only_healed;
    if (!holds || !longer || theirs->finished()) continue;
    return stale(absl::StrCat(other->name, theirs->has_until()
                                               ? absl::StrCat(" until step ", theirs->until())
                                               : " with no last step"));
  }
  if (only_healed && position.step() > report.until()) return stale("the job has come further");
  return finish;
}

}  // namespace lightship::protocol
