#include "lib/protocol/lighthouse/replies.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/leaving.h"
#include "lib/protocol/lighthouse/planner.h"
#include "lib/protocol/lighthouse/quorums.h"

namespace lightship::protocol {
namespace {

v1::Verdict LatestVerdict(const JobView& job, StoredRecord record) {
  v1::Verdict verdict;
  verdict.set_epoch(record->plan().epoch());
  verdict.set_commits(job.commits());
  if (const v1::PastEpoch* past = LatestEnding(*record)) *verdict.mutable_ending() = past->ending();
  if (job.metrics_are_current()) {
    verdict.mutable_metrics()->Add(job.metrics.values.begin(), job.metrics.values.end());
  }
  return verdict;
}

// The verdict on an epoch that was wiped from the store. The last leader may have died while it
// announced a commit, and a replica whose ranks part there has no usable state. So the rank is told
// all that its siblings have heard, and a yes waits for those that have yet to report.
std::optional<v1::Verdict> VerdictAfterWipe(const JobView& job, RankRef rank) {
  const v1::Report& report = *rank.state().report;
  v1::Verdict verdict;
  verdict.set_epoch(report.epoch());
  bool clean = false;
  bool all_reported = true;
  for (const RankState& sibling : rank.replica->ranks) {
    const v1::Report* theirs = sibling.report.get();
    all_reported = all_reported && theirs != nullptr;
    if (!theirs || theirs->history() != report.history() || theirs->epoch() != report.epoch()) {
      continue;
    }
    // A released rank leaves `commits` out. Its round stands in, unless an abort has raised that.
    const uint64_t commits = std::max(theirs->commits(), theirs->ended() ? 0 : theirs->round());
    // Only a rank that heard of the commit in an earlier session repeats its metrics.
    if (commits > verdict.commits() ||
        (commits == verdict.commits() && verdict.metrics().empty())) {
      verdict.set_commits(commits);
      *verdict.mutable_metrics() = theirs->metrics();
    }
    clean = clean || theirs->ended_cleanly();
  }
  const bool in_doubt = report.vote().yes() && verdict.commits() <= report.round() && !all_reported;
  const Duration patience =
      rank.replica->drain ? HeartbeatTimeout(job.record()) : StragglerTimeout(job.record());
  if (in_doubt && job.now() - rank.state().stalled_since < patience) return std::nullopt;

  v1::Ending& ending = *verdict.mutable_ending();
  ending.set_kind(clean ? v1::Ending::KIND_CLEAN : v1::Ending::KIND_FORGOTTEN);
  *ending.mutable_cause() = MakeCause(v1::Cause::KIND_LOST, "the lighthouse's store was wiped");
  return verdict;
}

// The verdict that the sender of `report` has yet to hear, if there is one.
std::optional<v1::Verdict> VerdictFor(const JobView& job, StoredRecord record, RankRef rank) {
  const v1::Report& report = *rank.state().report;
  if (report.epoch() == 0 || report.ended() || report.finished()) return std::nullopt;
  // After a wipe, a deposed lighthouse may have written a record back and used a number again.
  const bool other_epoch =
      report.epoch() == record->plan().epoch() && !rank.replica->member &&
      std::ranges::count(record->members(), rank.replica->name, &v1::Member::replica) == 0;
  const bool ours = report.history() == record->history() &&
                    report.epoch() <= record->plan().epoch() && !other_epoch;
  if (!ours) return VerdictAfterWipe(job, rank);
  if (report.epoch() == record->plan().epoch()) {
    if (job.running() && job.epoch->round() <= report.round()) return std::nullopt;
    return LatestVerdict(job, record);
  }
  v1::Verdict verdict;
  verdict.set_epoch(report.epoch());
  if (const v1::PastEpoch* past = FindEnding(*record, report.epoch())) {
    verdict.set_commits(past->commits());
    *verdict.mutable_ending() = past->ending();
    *verdict.mutable_metrics() = past->metrics();
    return verdict;
  }
  v1::Ending& ending = *verdict.mutable_ending();
  ending.set_kind(v1::Ending::KIND_UNKNOWN);
  *ending.mutable_cause() =
      MakeCause(v1::Cause::KIND_LOST, "this rank was away for so long that its epoch is forgotten");
  return verdict;
}

// Whether a rank that asks to join may be sent a quorum now.
bool MayHaveQuorum(const JobView& job, StoredRecord record, RankRef rank) {
  // Rule 9: a quorum with no secret says that its epoch is over, so it waits for the ending.
  const bool secret_lost = job.running() && record->secret().empty() && rank.replica->member &&
                           rank.state().report->epoch() < record->plan().epoch();
  // A report may cross the rank's Quorum message on its way. In a large job, sending that again for
  // each such heartbeat would bury the lighthouse.
  return !secret_lost && job.now() >= rank.state().quorum_in_flight_until;
}

// For a rank that asks to join and has no epoch to run, or that has finished.
std::optional<v1::Dismissal> DismissalFor(const JobView& job, StoredRecord record, RankRef rank) {
  const v1::Report& report = *rank.state().report;
  const std::optional<v1::Dismissal>& dismissal = rank.replica->dismissal;
  if (job.roster.closed(rank.state())) return record->closure().dismissal();
  if (dismissal && (report.has_join() || dismissal->kind() == v1::Dismissal::KIND_FINISHED)) {
    return dismissal;
  }
  if (report.finished() && !job.finishing &&
      JudgeFinish(job, rank).kind == Finish::Kind::kNothing) {
    return MakeDismissal(v1::Dismissal::KIND_FINISHED);
  }
  return std::nullopt;
}

// Says why a replica that asks to join is not in a quorum yet.
std::string WaitingFor(const JobView& job, const Replica& replica) {
  if (!replica.ready && !replica.whole()) {
    return "waiting for the rest of this replica: " + MissingRanksOf(replica);
  }
  if (replica.ready && KeptOutByCordon(job, replica)) {
    return absl::StrCat("waiting for `lightship uncordon`: the node ",
                        base::Quoted(*job.roster.CordonOn(replica)), " is cordoned");
  }
  if (std::string reason = StallReason(job); !reason.empty() || !job.running()) return reason;
  if (!replica.ready) return "";
  if (replica.reputation.held(job.now())) return replica.reputation.why_held;
  if (!job.admission.HasRoomFor(replica)) {
    return absl::StrCat("waiting as a spare: the job has ", MostMembers(job.settings()),
                        " replicas (max_replicas)");
  }
  if (replica.needs_link_test(job.now())) return "testing the links to the other replicas";
  return job.store_works() ? "waiting for the next commit, to join after it"
                           : "waiting for the lighthouse's store to come back";
}

v1::Pulse PulseFor(const JobView& job, const Replica& replica, const v1::Report& report) {
  std::string reason;
  if (report.has_join()) reason = WaitingFor(job, replica);
  if (report.parked()) reason = StallReason(job);
  v1::Pulse pulse;
  pulse.set_waiting_for(base::Printable(reason, kMaxTextBytes));
  if (report.has_join() && job.running()) pulse.set_step(job.step());
  return pulse;
}

// While the record is being stored: if the epoch has been aborted, this stops a lane collective
// that the rank is still in, since the verdict has to wait.
Send LateCancelFor(const JobView& job, const RankState& rank) {
  const v1::PastEpoch* ending = job.ending();
  if (ending == nullptr || rank.report->epoch() != ending->epoch() || !WaitsInLane(*rank.report) ||
      Benign(ending->ending().cause())) {
    return {};
  }
  return CancelFor(rank, Group::kLane, ending->ending().cause());
}

// Collects the answers to ranks of one replica.
class Answers {
 public:
  Answers(const JobView& job, Replica& replica)
      : job_(job), record_(job.log.stored()), replica_(replica), owed_quorum_{&replica} {}

  // The ranks have one and the same report.
  void Add(std::span<const uint32_t> ranks) {
    const RankRef first{&replica_, ranks[0]};
    const v1::Report& report = *first.state().report;
    if (!record_) {
      ToAll(LateCancelFor(job_, first.state()), ranks);
    } else if (std::optional<v1::Verdict> verdict = VerdictFor(job_, *record_, first)) {
      Send send{{first.state().session}};
      *send.message.mutable_verdict() = *std::move(verdict);
      return ToAll(std::move(send), ranks);
    }
    const bool asks = record_ && (report.has_join() || report.finished());
    if (!asks && !report.heartbeat()) return;
    Send pulse;
    for (const uint32_t rank : ranks) {
      if ((asks && AddNews({&replica_, rank})) || !report.heartbeat()) continue;
      if (job_.survey != nullptr && Keep(LinkTestFor(job_, replica_, rank))) continue;
      pulse.to.push_back(replica_.ranks[rank].session);
    }
    if (!pulse.to.empty()) *pulse.message.mutable_pulse() = PulseFor(job_, replica_, report);
    Keep(std::move(pulse));
  }

  std::vector<Send> Take() {
    if (record_ && !owed_quorum_.ranks.empty()) {
      std::ranges::move(QuorumsFor(*record_, std::move(owed_quorum_)), std::back_inserter(sends_));
    }
    return std::move(sends_);
  }

 private:
  // Gives the rank the oldest epoch that names it and that it has not entered, or else its
  // dismissal. False if it is owed neither.
  bool AddNews(RankRef rank) {
    if (!record_) return false;
    if (rank.state().report->has_join()) {
      if (!MayHaveQuorum(job_, *record_, rank)) return false;
      if (const auto missed = job_.roster.FindMissedEpoch(rank.state(), rank.rank)) {
        *MessageTo(rank).mutable_quorum() = MissedQuorumFor(*missed, rank);
        return true;
      }
      if (job_.roster.HasEpochToRun(replica_, rank.rank)) {
        owed_quorum_.ranks.push_back(rank.rank);
        return true;
      }
    }
    std::optional<v1::Dismissal> dismissal = DismissalFor(job_, *record_, rank);
    if (!dismissal) return false;
    *MessageTo(rank).mutable_dismissal() = *std::move(dismissal);
    return true;
  }

  v1::LighthouseMessage& MessageTo(RankRef rank) {
    return sends_.emplace_back(Send{{rank.state().session}}).message;
  }

  // What is for the first of the ranks goes to all of them.
  void ToAll(Send send, std::span<const uint32_t> ranks) {
    if (send.to.empty()) return;
    for (const uint32_t rank : ranks.subspan(1)) send.to.push_back(replica_.ranks[rank].session);
    Keep(std::move(send));
  }

  bool Keep(Send send) {
    if (send.to.empty()) return false;
    sends_.push_back(std::move(send));
    return true;
  }

  const JobView& job_;
  const std::optional<StoredRecord> record_;
  Replica& replica_;
  RanksRef owed_quorum_;
  std::vector<Send> sends_;
};

Send ToMembers(const JobView& job) {
  Send send;
  send.to.reserve(job.members.replicas().size() * job.settings().ranks_per_replica());
  for (const Replica* member : job.members.replicas()) {
    if (member == nullptr) continue;
    for (const RankState& rank : member->ranks) {
      // Rule 4: a rank that has not reported may not have adopted this leader's term.
      if (rank.report != nullptr) send.to.push_back(rank.session);
    }
  }
  return send;
}

}  // namespace

Send WelcomeFor(const JobView& job, const RankState& rank) {
  Send send{{rank.session}};
  v1::Welcome& welcome = *send.message.mutable_welcome();
  welcome.set_term(job.leader.term);
  welcome.set_leader(job.leader.leader);
  welcome.set_birth(rank.endpoint.birth());
  welcome.set_step(job.record().finished() ? 0 : job.step());
  welcome.set_node(rank.node);
  *welcome.mutable_capabilities() = OwnCapabilities();
  return send;
}

std::vector<Send> AnswersFor(const JobView& job, const RanksRef& to) {
  const auto report_of = [&](uint32_t rank) { return to.replica->ranks[rank].report.get(); };
  Answers answers(job, *to.replica);
  for (auto first = to.ranks.begin(); first != to.ranks.end();) {
    const auto end = std::find_if(
        first, to.ranks.end(), [&](uint32_t rank) { return report_of(rank) != report_of(*first); });
    answers.Add({std::exchange(first, end), end});
  }
  return answers.Take();
}

Send LinkTestFor(const JobView& job, const Replica& replica, uint32_t rank) {
  if (job.survey == nullptr || replica.ranks[rank].report == nullptr) return {};
  std::optional<v1::LinkTest> test = job.survey->TestFor(replica, rank);
  if (!test) return {};
  Send send{{replica.ranks[rank].session}};
  *send.message.mutable_link_test() = *std::move(test);
  return send;
}

Send CancelFor(const RankState& rank, Group group, const v1::Cause& cause) {
  if (rank.report == nullptr || rank.report->epoch() == 0) return {};
  Send send{{rank.session}};
  v1::Cancel& cancel = *send.message.mutable_cancel();
  cancel.set_epoch(rank.report->epoch());
  cancel.set_replica_group(group == Group::kReplica);
  *cancel.mutable_cause() = cause;
  return send;
}

Send CancelForMembers(const JobView& job, const v1::Cause& cause) {
  Send send = ToMembers(job);
  send.message.mutable_cancel()->set_epoch(job.plan().epoch());
  *send.message.mutable_cancel()->mutable_cause() = cause;
  return send;
}

Send VerdictForMembers(const JobView& job, StoredRecord record) {
  Send send = ToMembers(job);
  *send.message.mutable_verdict() = LatestVerdict(job, record);
  return send;
}

std::string StallReason(const JobView& job) {
  if (job.log.storing() && job.log.failing()) {
    return absl::StrCat("waiting for the store: ", job.log.status().message());
  }
  if (job.recovering()) return "waiting for the last quorum to report to a new lighthouse";
  return std::string(job.waiting_for);
}

}  // namespace lightship::protocol
