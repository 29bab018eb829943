#include "lib/protocol/lighthouse/replies.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/lighthouse/diagnosis.h"
#include "lib/protocol/lighthouse/heal_routes.h"
#include "lib/protocol/lighthouse/leaving.h"
#include "lib/protocol/lighthouse/planner.h"

namespace lightship::protocol {
namespace {

// Builds the Quorum message for one rank of the latest epoch's member `index`.
v1::Quorum MakeQuorum(StoredRecord record, uint32_t index, uint32_t rank) {
  const v1::Plan& plan = record->plan();
  const auto describe = [&](uint32_t other, v1::Peer& peer) {
    const v1::Member& member = MemberAt(*record, other);
    peer.set_index(other);
    peer.set_replica(member.replica());
    peer.set_address(member.ranks(static_cast<int>(rank)).address());
  };
  v1::Quorum quorum;
  *quorum.mutable_plan() = plan;
  *quorum.mutable_member() = MemberAt(*record, index);
  quorum.set_secret(record->secret());
  for (const uint32_t i : Neighbours(index, plan.members())) describe(i, *quorum.add_lane());
  const uint32_t first_joiner = HoldersAfter(plan, 0);
  if (index >= first_joiner) {
    describe(PassedOnBy(plan, index).value_or(quorum.member().donor()), *quorum.mutable_donor());
    for (const uint32_t i : MoreDonors(plan, quorum.member())) {
      describe(i, *quorum.add_more_donors());
    }
    quorum.set_passes_on(PassesOn(plan, index));
    return quorum;
  }
  for (uint32_t i = first_joiner; i < plan.members(); ++i) {
    if (MemberAt(*record, i).donor() != index || PassedOnBy(plan, i)) continue;
    describe(i, *quorum.add_joiners());
  }
  return quorum;
}

// The oldest epoch that names the rank and that it has not entered, if there is one.
std::optional<v1::Quorum> QuorumFor(const JobView& job, StoredRecord record, RankRef rank) {
  if (const auto missed = job.roster.FindMissedEpoch(rank.state(), rank.rank)) {
    v1::Quorum quorum;
    *quorum.mutable_plan() = *missed->plan;
    *quorum.mutable_member() = *missed->member;
    return quorum;
  }
  if (!job.roster.HasEpochToRun(*rank.replica, rank.rank)) return std::nullopt;
  return MakeQuorum(record, *rank.replica->member, rank.rank);
}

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
    if (commits > verdict.commits()) {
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

// Puts into `message` the verdict, the quorum or the dismissal that the rank is owed, if any.
void AddNews(const JobView& job, StoredRecord record, RankRef rank,
             v1::LighthouseMessage& message) {
  const v1::Report& report = *rank.state().report;
  const std::optional<v1::Dismissal>& dismissal = rank.replica->dismissal;
  // Rule 9: a quorum with no secret says that its epoch is over, so it waits for the ending.
  const bool secret_lost = job.running() && record->secret().empty() && rank.replica->member &&
                           report.epoch() < record->plan().epoch();
  if (auto verdict = VerdictFor(job, record, rank)) {
    *message.mutable_verdict() = *std::move(verdict);
  } else if (report.has_join() &&
             (secret_lost || job.now() < rank.state().quorum_in_flight_until)) {
    // Unless the secret is lost, this report crossed the rank's Quorum message on its way. In a
    // large job, sending that again for each such heartbeat would bury the lighthouse.
  } else if (auto quorum = report.has_join() ? QuorumFor(job, record, rank) : std::nullopt) {
    *message.mutable_quorum() = *std::move(quorum);
  } else if ((report.has_join() || report.finished()) && job.roster.closed(rank.state())) {
    *message.mutable_dismissal() = record->closure().dismissal();
  } else if (dismissal &&
             (report.has_join() ||
              (report.finished() && dismissal->kind() == v1::Dismissal::KIND_FINISHED))) {
    *message.mutable_dismissal() = *dismissal;
  } else if (report.finished() && !job.finishing &&
             JudgeFinish(job, rank).kind == Finish::Kind::kNothing) {
    *message.mutable_dismissal() = MakeDismissal(v1::Dismissal::KIND_FINISHED);
  }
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

Send ToMembers(const JobView& job) {
  Send send;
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

Send AnswerFor(const JobView& job, RankRef rank) {
  const v1::Report& report = *rank.state().report;
  Send send;
  if (const std::optional<StoredRecord> record = job.log.stored()) {
    AddNews(job, *record, rank, send.message);
  }
  if (send.message.body_case() == v1::LighthouseMessage::BODY_NOT_SET) {
    if (!report.heartbeat()) return send;
    if (Send test = LinkTestFor(job, *rank.replica, rank.rank); !test.to.empty()) return test;
    std::string reason;
    if (report.has_join()) reason = WaitingFor(job, *rank.replica);
    if (report.parked()) reason = StallReason(job);
    send.message.mutable_pulse()->set_waiting_for(base::Printable(reason, kMaxTextBytes));
    if (report.has_join() && job.running()) send.message.mutable_pulse()->set_step(job.step());
  }
  send.to = {rank.state().session};
  return send;
}

Send LinkTestFor(const JobView& job, const Replica& replica, uint32_t rank) {
  if (job.survey == nullptr || replica.ranks[rank].report == nullptr) return {};
  std::optional<v1::LinkTest> test = job.survey->TestFor(replica, rank);
  if (!test) return {};
  Send send{{replica.ranks[rank].session}};
  *send.message.mutable_link_test() = *std::move(test);
  return send;
}

Send LateCancelFor(const JobView& job, const RankState& rank) {
  const v1::PastEpoch* ending = job.ending();
  if (ending == nullptr || rank.report->epoch() != ending->epoch() || !WaitsInLane(*rank.report) ||
      Benign(ending->ending().cause())) {
    return {};
  }
  return CancelFor(rank, Group::kLane, ending->ending().cause());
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
