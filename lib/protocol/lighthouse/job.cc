#include "lib/protocol/lighthouse/job.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/agent_report.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/lighthouse/leaving.h"
#include "lib/protocol/lighthouse/replies.h"
#include "lib/protocol/lighthouse/speeds.h"
#include "lib/protocol/lighthouse/status_view.h"

namespace lightship::protocol {
namespace {

using LossKind = Membership::Loss::Kind;

// How long a job with no ranks stays in memory. One that could not be loaded stays for a moment
// too, so that its trouble is reported once and not for each try.
constexpr Duration kIdleLife = std::chrono::minutes(10);
constexpr Duration kUnloadedLife = std::chrono::seconds(10);
// The watchdog reads every report, so it does not run at each tick.
constexpr Duration kCheckInterval = std::chrono::milliseconds(100);
// A tick reads every rank too, so a job of thousands skips some.
constexpr Duration kTickPerRank = std::chrono::microseconds(5);
constexpr int kLeastTicksPerTimeout = 16;
// Trying to form a quorum or to finish an audit reads every rank. With more replicas than this, or
// in a large job, it is done at each tick, and not for each message, which would take time in the
// square of their number.
constexpr size_t kMostReplicasToReadAtOnce = 32;

bool IsQuickToRead(const Roster& roster, const v1::JobRecord& record) {
  const size_t replicas = roster.replicas().size();
  return replicas <= kMostReplicasToReadAtOnce &&
         !IsLargeJob(replicas, record.settings().ranks_per_replica());
}

template <typename Condition>
RanksRef RanksWhoseReport(Replica& replica, Condition holds) {
  RanksRef found{&replica};
  for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
    const v1::Report* report = replica.ranks[rank].report.get();
    if (report != nullptr && holds(*report)) found.ranks.push_back(rank);
  }
  return found;
}

// Gives `send` the replicas from the name `from` on, until it has sent `most` messages. Leaves in
// `from` the name at which to go on, if any remain.
void SendInTurns(Roster& roster, std::optional<std::string>& from, size_t most,
                 absl::FunctionRef<size_t(Replica&)> send) {
  auto entry = roster.replicas().lower_bound(*std::exchange(from, std::nullopt));
  for (size_t sent = 0; entry != roster.replicas().end() && sent < most; ++entry) {
    sent += send(entry->second);
  }
  if (entry != roster.replicas().end()) from = entry->first;
}

absl::Status Replaced(const std::string& replica) {
  return absl::AbortedError(
      absl::StrCat(kReplacedError, base::Quoted(replica),
                   ", or an operator has evicted this one. Restart all the ranks of a replica "
                   "together, and give each replica a name of its own"));
}

absl::Status RecordTooLarge(size_t limit, size_t fit) {
  return absl::ResourceExhaustedError(absl::StrCat(
      "the job's record may have ", limit, " bytes in the lighthouse's store, which is room for ",
      fit, " replicas. Run fewer, or use a store with a higher limit"));
}

}  // namespace

Job::Job(JobId id, LeaderContext& leader)
    : leader_(leader),
      log_(std::move(id), leader),
      roster_(log_.record(), leader),
      admission_(log_.record(), roster_, leader),
      phase_(Loading()),
      last_hello_(leader.now) {}

void Job::OnHello(SessionId session, v1::Hello hello) {
  last_hello_ = leader_.now;
  if (auto* loading = std::get_if<Loading>(&phase_)) {
    loading->hellos.emplace(session, std::move(hello));
    // Read again, since the record was not claimed if no rank was waiting when the last read ended.
    return log_.Read();
  }
  Admit(session, std::move(hello));
  Review();
}

void Job::OnReport(std::span<const SessionId> sessions, v1::Report report) {
  const absl::Status valid = Validate(report, sessions.size());
  const auto shared = std::make_shared<const v1::Report>(std::move(report));
  for (uint32_t place = 0; place < sessions.size();) {
    const uint32_t first_place = place++;
    std::optional<RankRef> rank = roster_.Find(sessions[first_place]);
    if (!rank) continue;
    if (!valid.ok()) {
      leader_.Dismiss(roster_.Detach(*rank),
                      MakeDismissal(base::Annotate(valid, "malformed report")));
      Drop(*rank, LossKind::kExcluded, "sent a malformed report");
      Review();
      continue;
    }
    RanksRef from{rank->replica};
    from.ranks.reserve(std::min(sessions.size(), rank->replica->ranks.size()));
    from.ranks.push_back(rank->rank);
    for (; place < sessions.size(); ++place) {
      // The ranks usually come in their order, which saves the search.
      const uint32_t next = from.ranks.back() + 1;
      const bool in_order = next < from.replica->ranks.size() &&
                            sessions[place] != SessionId::kNone &&
                            from.replica->ranks[next].session == sessions[place];
      rank = in_order ? RankRef{from.replica, next} : roster_.Find(sessions[place]);
      if (!rank || rank->replica != from.replica) break;
      from.ranks.push_back(rank->rank);
    }
    TakeReport(from, shared, first_place);
  }
}

void Job::TakeReport(const RanksRef& from, const std::shared_ptr<const v1::Report>& report,
                     uint32_t first_place) {
  Replica& replica = *from.replica;
  const Roster::Change change = roster_.OnReport(from, report, first_place);
  if (change.arrived) Emit(Event::Kind::kArrived, replica.name, replica.name + " asks to join");
  LearnMetrics(*report);
  auto* running = std::get_if<Running>(&phase_);
  if (running != nullptr && running->epoch.ShowsPreparedChange(*report)) {
    TakeUpPreparedChange(v1::Ending::KIND_CLEAN);
    running = &std::get<Running>(phase_);
  }
  if (running != nullptr && replica.member) Count(running->epoch, from);
  if (survey_ && report->has_links()) {
    for (const uint32_t rank : from.ranks) survey_->OnResult({&replica, rank}, report->links());
  }
  const bool surveyed = FinishSurvey();
  const bool finished = report->finished() && std::ranges::any_of(from.ranks, [&](uint32_t rank) {
                          return OnFinish({&replica, rank});
                        });
  const bool asks = change.readiness && replica.ready;
  if (running != nullptr && asks && roster_.eligible(replica) && !replica.drain &&
      IsAheadFromBeforeWipe(view(), replica)) {
    running->outrun = true;
  }
  Answer(from);
  if (report->has_audit()) {
    for (const uint32_t rank : from.ranks) OnAuditRequest({&replica, rank});
  }
  if (report->has_proposal()) {
    for (const uint32_t rank : from.ranks) {
      leader_.Post(
          choices_.OnProposal(replica.ranks[rank].session, *report, view().plan().lineage()));
    }
  }
  if (IsQuickToRead(roster_, record())) FinishAudit();
  if (running != nullptr || finished || surveyed || change.readiness) Review();
  if (asks || surveyed) PrepareNewPlan();
}

// The last leader may have died when it had told only some ranks of a commit.
void Job::LearnMetrics(const v1::Report& report) {
  if (report.metrics().empty() || report.history() != record().history() ||
      std::pair(report.epoch(), report.commits()) <= std::pair(metrics_.epoch, metrics_.commits)) {
    return;
  }
  metrics_ = {{report.metrics().begin(), report.metrics().end()}, report.epoch(), report.commits()};
}

void Job::OnClose(SessionId session, bool rank_gone) {
  if (auto* loading = std::get_if<Loading>(&phase_)) loading->hellos.erase(session);
  const std::optional<RankRef> rank = roster_.Find(session);
  if (!rank) return;
  roster_.Detach(*rank);
  if (!rank_gone || leader_.now < lenient_until_) return roster_.AwaitReturn(*rank);
  // A rank also closes its stream when it has not heard from its lighthouse for too long.
  const bool outage = mostly_quiet_ && roster_.WasQuiet(*rank->replica);
  Drop(*rank, outage ? LossKind::kCutOff : LossKind::kClosed, "died or left");
  Review();
}

std::optional<uint64_t> Job::OnStoreReply(const StoreReply& reply) {
  const auto* loading = std::get_if<Loading>(&phase_);
  const bool wanted = loading != nullptr && !loading->hellos.empty();
  const bool was_failing = log_.failing();
  const JobLog::Outcome outcome =
      log_.OnReply(reply, wanted ? &loading->hellos.begin()->second.settings() : nullptr);
  if (outcome == JobLog::Outcome::kClaimed) log_.RecallEvents();
  if (was_failing && !log_.failing()) {
    Emit(Event::Kind::kStoreRecovered, "", "the job's record can be written again");
  }
  if (outcome == JobLog::Outcome::kOutranked) return log_.later_term();
  if (outcome == JobLog::Outcome::kClaimed) OnLoaded();
  if (outcome == JobLog::Outcome::kStored) OnStored();
  if (outcome == JobLog::Outcome::kFailed) OnStoreFailed(/*first=*/!was_failing);
  PrepareNewPlan();
  return std::nullopt;
}

void Job::OnPause(Duration length) {
  // Ranks give up on a lighthouse that is silent for too long, and close their streams.
  if (loaded() && length >= HeartbeatTimeout(record()) / 2) {
    lenient_until_ = leader_.now + HeartbeatTimeout(record());
  }
}

void Job::Tick() {
  if (const auto* loading = std::get_if<Loading>(&phase_)) {
    if (!loading->hellos.empty()) log_.Tick();
    return;
  }
  log_.Tick();
  if (answer_from_) AnswerSome();
  if (test_from_) SendSomeLinkTests();
  if (leader_.now < next_tick_) return;
  const auto ranks =
      static_cast<int64_t>(roster_.replicas().size()) * record().settings().ranks_per_replica();
  next_tick_ = leader_.now + std::min(ranks * kTickPerRank,
                                      std::max(kCheckInterval,
                                               HeartbeatTimeout(record()) / kLeastTicksPerTimeout));

  mostly_quiet_ = roster_.MostlyQuiet(members().replicas());
  for (const RankRef rank : roster_.Tick()) {
    Drop(rank, mostly_quiet_ ? LossKind::kCutOff : LossKind::kSilent,
         absl::StrCat("was silent for ", base::FormatDuration(HeartbeatTimeout(record())),
                      " (heartbeat_timeout)"));
  }
  if (leader_.now >= next_check_) {
    next_check_ = leader_.now + kCheckInterval;
    Apply(CheckReplicaGroups(view()));
    Apply(CheckLanes(view()));
    Apply(CheckStragglers(view()));
    roster_.Prune();
  }
  if (view().recovering() && !log_.storing()) {
    std::optional<EpochEnd> end =
        std::get<Running>(phase_).epoch.GiveUpRecovery(roster_, leader_.now);
    // If nobody can say how the epoch ended, the one that was prepared may have run too.
    if (end && end->kind == v1::Ending::KIND_UNKNOWN && record().has_prepared()) {
      TakeUpPreparedChange(v1::Ending::KIND_UNKNOWN);
    } else if (end) {
      End(*std::move(end));
    }
  }
  FinishSurvey();
  FinishAudit();
  Review(/*on_tick=*/true);
  PrepareNewPlan();
  DismissLeavers();
  RefreshRecord();
}

void Job::Drain(const v1::Selector& selector, Targets& targets) {
  const std::vector<Replica*> picked = Pick(selector, targets);
  for (Replica* replica : picked) roster_.RequestDrain(*replica);
  WarnOfLoss(picked, /*drained=*/true, targets);
}

void Job::Evict(const v1::Selector& selector, Targets& targets) {
  const std::vector<Replica*> picked = Pick(selector, targets);
  WarnOfLoss(picked, /*drained=*/false, targets);
  for (Replica* replica : picked) {
    const std::string why = replica->name + " was evicted by an operator";
    SendAway(*replica, why, MakeDismissal(absl::AbortedError(why)));
    roster_.Retire(*replica, leader_.next_birth());
  }
  if (!picked.empty()) Review();
}

void Job::List(const v1::Selector& selector, Targets& targets) { Pick(selector, targets); }

void Job::ListNodes(std::set<std::string>& nodes, size_t most) const {
  for (const auto& [name, replica] : roster_.replicas()) {
    for (const RankState& rank : replica.ranks) {
      if (nodes.size() >= most) return;
      if (rank.alive && !rank.node.empty()) nodes.insert(rank.node);
    }
  }
}

void Job::HangUpAll() {
  if (auto* loading = std::get_if<Loading>(&phase_)) {
    for (const auto& [session, hello] : std::exchange(loading->hellos, {})) leader_.Hangup(session);
  }
  for (auto& [name, replica] : roster_.replicas()) {
    for (const SessionId session : roster_.DetachAll(replica)) leader_.Hangup(session);
  }
}

bool Job::expired() const {
  const auto* loading = std::get_if<Loading>(&phase_);
  if (log_.awaits_reply() || log_.storing() || (loading && !loading->hellos.empty())) return false;
  const Duration idle = leader_.now - std::max(last_hello_, roster_.last_alive());
  return idle >= (loading ? kUnloadedLife : kIdleLife);
}

JobStatus Job::Status() const {
  return loaded() ? DescribeJob(view(), stats_) : DescribeUnloadedJob(log_);
}

void Job::OnLoaded() {
  auto hellos = std::move(std::get<Loading>(phase_).hellos);
  stats_.OnLoaded(leader_.now);
  Membership members(record(), roster_.Load());
  if (const v1::PastEpoch* past = LatestEnding(record())) {
    metrics_ = {{past->metrics().begin(), past->metrics().end()}, past->epoch(), past->commits()};
    for (const std::string& name : past->dropped()) {
      if (Replica* dropped = roster_.Find(name)) {
        members.Lose(*dropped->member, {DroppedFor(past->ending().cause()), name + " was dropped"});
      }
    }
    for (const std::string& name : past->ending().drained()) {
      if (Replica* drained = roster_.Find(name)) {
        Admission::Dismiss(*drained, MakeDismissal(v1::Dismissal::KIND_DRAINED));
      }
    }
  }
  admission_.OnLoaded(members);
  if (record().has_plan() && LatestEnding(record()) == nullptr) {
    phase_.emplace<Running>(Running{Epoch(record(), std::move(members), leader_.now)});
  } else {
    phase_.emplace<Forming>(Forming{std::move(members), Gathering()});
  }
  if (log_.inherited() && record().has_plan() && !record().finished()) {
    all_known_at_ = leader_.now + HeartbeatTimeout(record());
    Emit(Event::Kind::kInherited, "", "");
  }
  for (auto& [session, hello] : hellos) Admit(session, std::move(hello));
}

void Job::OnStored() {
  unblocked_at_ = leader_.now;
  std::ranges::move(log_.TakeEvents(), std::back_inserter(leader_.effects.events));
  if (view().ending() != nullptr) AnnounceVerdict();
  answer_from_ = "";
  AnswerSome();
  Review();
}

void Job::OnStoreFailed(bool first) {
  absl::Status why = log_.status();
  const bool unreadable = absl::IsDataLoss(why) || absl::IsFailedPrecondition(why);
  if (unreadable) {
    why = absl::Status(why.code(),
                       absl::StrCat(why.message(),
                                    ". It has been left untouched. Restore or remove it, and "
                                    "running trainers carry on; or use another job or run_id"));
  }
  if (first) Emit(Event::Kind::kStoreFailed, "", std::string(why.message()));
  auto* loading = std::get_if<Loading>(&phase_);
  if (loading == nullptr) return;
  for (const auto& [session, hello] : std::exchange(loading->hellos, {})) {
    // A rank that has been in the job may hold its only state, so it is told to keep trying.
    if (unreadable && hello.endpoint().birth() == 0) {
      leader_.Dismiss(session, MakeDismissal(why));
    } else {
      leader_.Redirect(session, TryAgain(std::string(why.message())));
    }
  }
}

void Job::Admit(SessionId session, v1::Hello hello) {
  v1::Endpoint& endpoint = *hello.mutable_endpoint();
  const bool fresh = endpoint.birth() == 0;
  if (fresh) {
    endpoint.set_birth(leader_.next_birth());
    ++leader_.births;
    // Only a new process is turned away here. One that comes back may be owed a verdict.
    const std::optional<StoredRecord> stored = log_.stored();
    if (stored && endpoint.birth() < (*stored)->closure().births_below()) {
      return leader_.Dismiss(session, (*stored)->closure().dismissal());
    }
  }
  if (!AgreeOnSettings(session, hello)) return;
  const bool new_name = roster_.Find(hello.replica()) == nullptr;
  const absl::StatusOr<Replica*> entry = roster_.Entry(hello.replica());
  if (!entry.ok()) return Refuse(session, hello, entry.status());
  Replica& replica = **entry;
  if (new_name && hello.generated_name()) admission_.OnGeneratedName(replica, hello.node());
  if (fresh) admission_.OnNewProcess(replica);

  const Roster::Arrival arrival = Roster::Classify(replica, hello.rank(), endpoint, fresh);
  if (arrival == Roster::Arrival::kRetired) return Refuse(session, hello, Replaced(replica.name));
  if (arrival == Roster::Arrival::kReplaces) {
    SendAway(replica, replica.name + " was replaced by a new process",
             MakeDismissal(Replaced(replica.name)));
    roster_.Retire(replica, endpoint.birth());
  }
  const RankRef rank{&replica, hello.rank()};
  leader_.Hangup(roster_.Detach(rank));
  roster_.Attach(rank, session, hello);
  leader_.Post(WelcomeFor(view(), rank.state()));
}

// False if the session has been turned away, because its settings are not the job's.
bool Job::AgreeOnSettings(SessionId session, const v1::Hello& hello) {
  const std::string difference = Difference(hello.settings(), record().settings());
  if (difference.empty()) {
    // A job that trainers of the first release began takes on the options that those lack.
    if (record().settings().retry_timeout_ms() == 0) log_.ChangeSettings(hello.settings());
    return true;
  }
  if (roster_.in_use() || hello.endpoint().birth() < record().closure().births_below()) {
    Refuse(session, hello,
           absl::FailedPreconditionError(
               absl::StrCat(difference, ". All the ranks of job ", base::Quoted(id().job),
                            " must agree: use its settings, or another job or run_id")));
    return false;
  }
  // Ranks that return with the old settings would be refused, and they may hold the only state.
  const Duration grace = std::max(HeartbeatTimeout(record()), RestartGrace(record()));
  const bool may_return =
      record().has_plan() && !record().finished() && leader_.now - roster_.last_in_use() < grace;
  const std::optional<StoredRecord> stored = log_.stored();
  if (!stored || may_return) {
    leader_.Redirect(session,
                     TryAgain("the job's ranks had other settings, and may be about to return"));
    return false;
  }
  // Nobody is left who uses the old settings, so the job takes the new ones.
  for (auto& [name, replica] : roster_.replicas()) {
    SendAway(replica, name + " had other settings",
             replica.dismissal.value_or((*stored)->closure().dismissal()));
  }
  roster_.Clear();
  log_.ChangeSettings(hello.settings());
  return true;
}

void Job::Refuse(SessionId session, const v1::Hello& hello, const absl::Status& why) {
  Emit(Event::Kind::kRefused, hello.replica(),
       absl::StrCat(RankName(hello.replica(), hello.rank()), " was refused: ", why.message()));
  leader_.Dismiss(session, MakeDismissal(why));
}

// Counts one rank as dead, which loses its replica.
void Job::Drop(RankRef rank, LossKind kind, const std::string& how) {
  Replica& replica = *rank.replica;
  const std::string why = absl::StrCat(RankName(replica.name, rank.rank), " ", how);
  leader_.Hangup(roster_.Detach(rank));
  // A rank that was cut off may still finish an update with its siblings. The watchdog frees them
  // if it stays away.
  if (roster_.eligible(replica) && !finishing_ && kind != LossKind::kCutOff &&
      Roster::ShouldCancelSiblings(replica)) {
    const v1::Cause cause = MakeCause(v1::Cause::KIND_LOST, why);
    for (const RankState& sibling : replica.ranks) {
      leader_.Post(CancelFor(sibling, Group::kReplica, cause));
    }
  }
  Lose(replica, {kind, why});
  if (survey_) survey_->OnDeath(rank);
  Roster::MarkDead(rank);
}

void Job::Lose(Replica& replica, Membership::Loss loss) {
  if (roster_.eligible(replica) && !finishing_ && replica.introduced && replica.whole()) {
    Emit(Event::Kind::kLost, replica.name, loss.why);
  }
  // A death breaks links, and the votes that say so often arrive first and count as aborts.
  if (replica.member && members().Lose(*replica.member, std::move(loss))) {
    admission_.OnLoss(members());
  }
}

// Dismisses all the ranks of a replica whose entry in the roster is about to be reset or erased.
void Job::SendAway(Replica& replica, const std::string& why, const v1::Dismissal& dismissal) {
  Lose(replica, {.why = why});
  for (uint32_t rank = 0; survey_ && rank < replica.ranks.size(); ++rank) {
    survey_->OnDeath({&replica, rank});
  }
  for (const SessionId session : roster_.DetachAll(replica)) leader_.Dismiss(session, dismissal);
  members().Remove(replica);
}

// Takes the report of a rank that has closed after its last step. True if that changes anything.
bool Job::OnFinish(RankRef rank) {
  const Finish finish = JudgeFinish(view(), rank);
  if (finish.kind == Finish::Kind::kStale) {
    Lose(*rank.replica, {.why = finish.text});
    v1::Dismissal dismissal = MakeDismissal(v1::Dismissal::KIND_FINISHED);
    dismissal.set_text(base::Printable(finish.text, kMaxTextBytes));
    Admission::Dismiss(*rank.replica, std::move(dismissal));
    return true;
  }
  if (finish.kind != Finish::Kind::kCompletes) return false;
  return finishing_ = true;
}

// Grants the drains that take effect with `ending`, and lists them in it.
void Job::GrantDrains(v1::PastEpoch& ending) {
  const JobView job = view();
  const Replica* keeper = Holders(job, ending).FindKeeper();
  for (Replica* member : job.members.replicas()) {
    if (member == nullptr || !member->drain || member == keeper) continue;
    Admission::Dismiss(*member, MakeDismissal(v1::Dismissal::KIND_DRAINED));
    ending.mutable_ending()->add_drained(member->name);
  }
}

// Sends away the replicas that are to go and need no ending for it, since they wait or are broken.
// The last holder stays.
void Job::DismissLeavers() {
  if (log_.storing()) return;
  const auto leaves = [&](const Replica& replica) {
    if (replica.dismissal) return false;
    if (replica.drain) return replica.ready || roster_.any_gone(replica);
    return replica.ready && !replica.reputation.final_error.ok();
  };
  auto& replicas = roster_.replicas();
  if (std::ranges::none_of(replicas, [&](auto& entry) { return leaves(entry.second); })) return;
  const JobView job = view();
  const v1::PastEpoch ending = EndingSoFar(job);
  const Holders holders(job, ending);
  const Replica* keeper = holders.FindKeeper();
  const bool state_stays = std::ranges::any_of(replicas, [&](const auto& entry) {
    return holders.contains(entry.second) && entry.second.reputation.final_error.ok();
  });
  for (auto& [name, replica] : replicas) {
    if (!leaves(replica) || &replica == keeper) continue;
    if (replica.drain) {
      if (replica.ready) Emit(Event::Kind::kDrained, name, name + " was drained while it waited");
      Admission::Dismiss(replica, MakeDismissal(v1::Dismissal::KIND_DRAINED));
      AnswerAll(replica);
    } else if (state_stays) {
      Expel(replica, absl::Status(replica.reputation.final_error));
    }
  }
}

// Gives a final error to a replica that asks to join.
void Job::Expel(Replica& replica, const absl::Status& why) {
  Emit(Event::Kind::kRefused, replica.name,
       absl::StrCat(replica.name, " was sent away: ", why.message()));
  Admission::Dismiss(replica, MakeDismissal(why));
  AnswerAll(replica);
}

// Finds the replicas that an operator means, and adds them to `targets`.
std::vector<Replica*> Job::Pick(const v1::Selector& selector, Targets& targets) {
  if (!selector.job().empty() && selector.job() != id().job) return {};
  if (selector.has_run_id() && selector.run_id() != id().run_id) return {};
  std::vector<Replica*> picked = roster_.Select(selector);
  for (const Replica* replica : picked) {
    v1::Target& target = *targets.Add();
    target.set_job(id().job);
    target.set_run_id(id().run_id);
    target.set_replica(replica->name);
    for (const RankState& rank : replica->ranks) {
      if (rank.alive) target.add_incarnations(rank.endpoint.incarnation());
    }
  }
  return picked;
}

// The leavers must be the last of `targets`.
void Job::WarnOfLoss(const std::vector<Replica*>& leavers, bool drained, Targets& targets) const {
  if (!leavers.empty()) targets.rbegin()->set_warning(DescribeStateLost(view(), leavers, drained));
}

// Takes whatever decision is due. None is taken while the last one waits for the store.
void Job::Review(bool on_tick) {
  if (log_.storing()) return;
  auto* forming = std::get_if<Forming>(&phase_);
  if (forming == nullptr) return Decide();
  if (on_tick || IsQuickToRead(roster_, record()) ||
      forming->gathering.LastSurvivorHasAsked(forming->members)) {
    Form(*forming);
  }
}

void Job::Count(Epoch& epoch, const RanksRef& from) {
  const uint64_t round = epoch.round();
  bool had_voted = true;
  bool in_epoch = true;
  for (const uint32_t rank : from.ranks) {
    had_voted = had_voted && epoch.ballot().yes(*from.replica->member, rank) != nullptr;
    in_epoch = epoch.Count({from.replica, rank}) && in_epoch;
  }
  if (in_epoch) JobStats::OnReport(view(), from, had_voted);
  if (epoch.round() > round && !log_.storing()) AnnounceCommit();
}

void Job::Decide() {
  // After a commit the next round may be lost already, so the epoch is asked again.
  while (auto* running = std::get_if<Running>(&phase_)) {
    if (running->epoch.FinishRecovery()) unblocked_at_ = leader_.now;
    Epoch::Decision decision = running->epoch.Decide(finishing_);
    if (std::holds_alternative<Epoch::Pending>(decision)) return;
    if (auto* end = std::get_if<EpochEnd>(&decision)) return End(std::move(*end));
    Commit(*running, std::get<Epoch::Commit>(decision));
  }
}

void Job::Commit(Running& running, Epoch::Commit commit) {
  Epoch& epoch = running.epoch;
  const JobView job = view();
  admission_.OnCommit(job.members, commit.passed_regular_audit);
  if (epoch.round() == 0) {
    for (Event& event : JobStats::HealEvents(job)) log_.Emit(std::move(event));
  }
  if (job.plan().heal_only()) return End(epoch.EndAfterCommit());

  JobStats::OnAllVoted(job);
  std::vector<Event> changes_of_pace;
  TimeRound(job, changes_of_pace);
  for (Event& event : changes_of_pace) log_.Emit(std::move(event));
  metrics_ = {epoch.ballot().Metrics(), job.plan().epoch(), epoch.round() + 1};
  if (epoch.in_last_round() || ChangeIsDue(running)) {
    return End(epoch.EndAfterCommit());
  }
  epoch.Advance();
  AnnounceCommit();
}

bool Job::WantsNewPlan() const { return admission_.CanGrow() || WantsNewShares(view()); }

// Whether the epoch should end with the open round's commit. An ending cannot be taken back, so
// none is begun by choice unless the store seems to work.
bool Job::ChangeIsDue(const Running& running) const {
  const JobView job = view();
  const bool probe_passed = running.store_probed && !log_.writing();
  const bool healed = HoldersAfter(job.plan(), 0) < HoldersAfter(job.plan(), 1);
  return job.store_works() && (healed || RollingIsOver(job) || running.outrun || DrainIsDue(job) ||
                               (probe_passed && WantsNewPlan()));
}

// A newcomer is let in only after its links have been tested. Neither that nor a change of shares
// happens before a write has shown that the epoch's ending could be stored. The members go on
// training meanwhile.
void Job::PrepareNewPlan() {
  auto* running = std::get_if<Running>(&phase_);
  if (running == nullptr || log_.storing()) return;
  if (!survey_ && !running->epoch.recovering()) {
    if (const auto entrants = NewcomersToTest(view()); !entrants.empty()) StartSurvey(entrants);
  }
  PrepareChange(*running);
  if (log_.storing() || record().has_prepared() || running->store_probed || !WantsNewPlan()) return;
  running->store_probed = true;
  log_.Probe();
}

// Rule 8: stores a change that is due while the members compute, so that they need not wait for it.
void Job::PrepareChange(Running& running) {
  const Epoch& epoch = running.epoch;
  // The write holds back all announcements, so it waits until every member has been sent its
  // quorum.
  if (epoch.inherited_at() || record().plan().heal_only() || record().has_prepared() ||
      epoch.round() < running.prepare_from || answer_from_ || running.outrun || finishing_ ||
      !ChangeIsDue(running)) {
    return;
  }
  running.prepare_from = epoch.round() + 1;
  std::optional<NewEpoch> next = PlanAhead(view());
  if (!next || !log_.CanPrepare(*next)) return;
  log_.RecordPrepared(epoch.round() + 1, *std::move(next));
  Store();
}

// Goes from an inherited epoch, which has ended as `kind` says, to the one prepared to follow it.
// That is inherited too, since the leader before may have started it.
void Job::TakeUpPreparedChange(v1::Ending::Kind kind) {
  Epoch& epoch = std::get<Running>(phase_).epoch;
  const Time inherited_at = *epoch.inherited_at();
  const bool clean = kind == v1::Ending::KIND_CLEAN;
  v1::PastEpoch past =
      epoch.End({.kind = kind,
                 .cause = clean ? MakeCause(v1::Cause::KIND_MEMBERSHIP, "the quorum is changing")
                                : MakeCause(v1::Cause::KIND_LOST,
                                            "no whole replica reported to a new lighthouse")});
  if (clean) past.set_commits(record().prepared().commits());
  metrics_.AddTo(past);
  std::map<std::string, Membership::Loss> losses;
  for (const auto& [index, loss] : members().losses()) {
    losses.emplace(MemberAt(record(), index).replica(), loss);
  }
  std::optional<v1::PastEpoch> previous = EndingToKeep(view(), past);
  members().Disband();
  log_.RecordPreparedStart(std::move(previous));
  Membership next(record(), roster_.TakeIntoPreparedQuorum());
  Epoch& taken_up =
      phase_.emplace<Running>(Running{Epoch(record(), std::move(next), inherited_at)}).epoch;

  for (Replica* member : members().replicas()) {
    if (member == nullptr) continue;
    if (const auto loss = losses.find(member->name); loss != losses.end()) {
      members().Lose(*member->member, loss->second);
    } else if (!roster_.eligible(*member)) {
      members().Lose(*member->member, {.why = member->name + " has left"});
    }
    for (uint32_t rank = 0; rank < member->ranks.size(); ++rank) {
      if (member->ranks[rank].report != nullptr) taken_up.Count({member, rank});
    }
  }
  admission_.OnLoaded(members());
  Store();
}

void Job::StartSurvey(const std::vector<LinkSurvey::Entrant>& entrants) {
  // A rank may take one timeout to connect, and another to wait for the large packets.
  const Duration longest = 2 * ConnectTimeout(record().settings()) + HeartbeatTimeout(record());
  survey_.emplace(
      leader_.config.random() | 1, entrants, leader_.now + longest,
      admission_.doubts_links() ? std::optional(StragglerTimeout(record())) : std::nullopt);
  test_from_ = "";
  SendSomeLinkTests();
  FinishSurvey();
}

void Job::SendSomeLinkTests() {
  if (!survey_) return test_from_.reset();
  const JobView job = view();
  SendInTurns(roster_, test_from_, leader_.config.answers_at_once, [&](Replica& replica) {
    size_t sent = 0;
    for (uint32_t rank = 0; rank < replica.ranks.size(); ++rank) {
      Send test = LinkTestFor(job, replica, rank);
      sent += test.to.size();
      leader_.Post(std::move(test));
    }
    return sent;
  });
}

// Acts on the running survey if it is complete, and says whether it was.
bool Job::FinishSurvey() {
  if (!survey_ || !survey_->done(leader_.now)) return false;
  admission_.OnSurvey(survey_->Conclude(roster_.replicas()));
  survey_.reset();
  if (auto* forming = std::get_if<Forming>(&phase_)) forming->surveying = false;
  AnnounceHolds();
  return true;
}

void Job::OnAuditRequest(RankRef rank) {
  const v1::Report& report = *rank.state().report;
  const JobView job = view();
  const uint64_t step = report.position().step();
  if (rank.replica->member && report.epoch() == job.plan().epoch() && step == job.step()) {
    if (!audit_ || !audit_->is_for(report.epoch(), step)) audit_.emplace(report.epoch(), step);
    return audit_->OnRequest(rank, report.audit());
  }
  if (!report.audit().waiting()) return;
  // The job has gone on without this rank, so there is nothing to compare its state with.
  Send send{{rank.state().session}};
  send.message.mutable_pulse()->mutable_audit()->set_step(step);
  leader_.Post(std::move(send));
}

void Job::FinishAudit() {
  if (audit_ && !audit_->is_for(view().plan().epoch(), view().step())) audit_.reset();
  if (!audit_) return;
  for (Send& answer : audit_->TakeAnswers(record(), members())) leader_.Post(std::move(answer));
}

void Job::Apply(Findings findings) {
  for (Send& cancel : findings.cancels) leader_.Post(std::move(cancel));
  for (const auto& [replica, why] : findings.stragglers) {
    if (findings.end) {
      EmitOnceStored(Event::Kind::kLost, replica->name, why);
    } else {
      members().Lose(*replica->member, {.why = why});
      Emit(Event::Kind::kLost, replica->name, why);
    }
  }
  if (findings.end) End(*std::move(findings.end));
}

// Goes from Running to Forming.
void Job::End(EpochEnd end) {
  Epoch& epoch = std::get<Running>(phase_).epoch;
  admission_.OnEnd(epoch.members(), end);
  // A newcomer's survey takes the members' links on trust, and they are now in doubt.
  if (end.cause.kind() == v1::Cause::KIND_LINK) survey_.reset();
  v1::PastEpoch ending = epoch.End(end);
  metrics_.AddTo(ending);
  if (!finishing_) GrantDrains(ending);
  log_.RecordEnding(std::move(ending));
  // An unknown ending means that no holder has reported since the job was loaded, so that time
  // counts towards restart_grace.
  const bool unknown = end.kind == v1::Ending::KIND_UNKNOWN;
  Forming next{std::move(epoch.members()), Gathering(unknown ? *epoch.inherited_at() : kNever)};
  phase_.emplace<Forming>(std::move(next));

  const JobView job = view();
  if (end.commits_open_round && !job.plan().heal_only()) log_.EmitOnceStored(stats_.OnCommit(job));
  if (!Benign(end.cause)) {
    log_.EmitOnceStored(stats_.OnAbort(job, end.cause));
    leader_.Post(CancelForMembers(job, end.cause));
  }
  for (const std::string& name : job.ending()->ending().drained()) {
    EmitOnceStored(Event::Kind::kDrained, name, name + " was drained");
  }
  finishing_ ? Close(absl::OkStatus()) : Store();
}

void Job::Form(Forming& forming) {
  if (finishing_) return Close(absl::OkStatus());
  // A leader that loads a job between epochs has seen none of its members die.
  for (const Replica* member : forming.members.replicas()) {
    if (forming.members.survives(member) && !member->ready && roster_.any_gone(*member)) {
      forming.members.Lose(*member->member, {LossKind::kSilent,
                                             member->name + " did not report to a new lighthouse"});
    }
  }
  std::string reason = "testing the links between the replicas";
  while (!forming.surveying) {
    Gathering::Decision decision = forming.gathering.Decide(view());
    if (const auto* failure = std::get_if<absl::Status>(&decision)) return Close(*failure);
    if (const auto* start = std::get_if<Gathering::Start>(&decision)) {
      if (Start(*start)) return;
    } else if (const auto* survey = std::get_if<Gathering::Survey>(&decision)) {
      forming.surveying = true;
      StartSurvey(survey->entrants);
    } else if (std::holds_alternative<Gathering::Judge>(decision)) {
      const absl::Status outcome = admission_.Judge(forming.members);
      AnnounceHolds();
      if (!outcome.ok()) return Close(outcome);
      DismissLeavers();
    } else {
      reason = std::move(std::get<Gathering::Wait>(decision).reason);
      break;
    }
  }
  if (forming.gathering.NoteWait(std::move(reason), leader_.now)) {
    Emit(Event::Kind::kWaiting, "", forming.gathering.waiting_for());
  }
}

// Goes from Forming to Running. False if it has had to send replicas away instead.
bool Job::Start(const Gathering::Start& start) {
  const Selection& selection = start.selection;
  NewEpoch next =
      PlanEpoch(view(), selection,
                start.new_lineage ? leader_.config.random() | 1 : record().plan().lineage());
  const size_t fit = std::max(log_.MembersThatFit(next), selection.holders.size());
  if (fit < next.members.size()) {
    const absl::Status why = RecordTooLarge(leader_.config.max_record_bytes, fit);
    if (start.new_lineage && fit < record().settings().min_replicas()) {
      Close(why);
      return true;
    }
    for (size_t i = fit; i < next.members.size(); ++i) {
      Expel(*roster_.Find(next.members[i].replica()), why);
    }
    return false;
  }
  const std::string rollback = DescribeRollback(view(), selection, next.plan);
  if (const v1::PastEpoch* past = view().ending()) {
    for (const std::string& name : past->ending().diverged()) {
      const Replica* diverged = roster_.Find(name);
      if (diverged != nullptr && diverged->dismissal) continue;
      EmitOnceStored(Event::Kind::kDiverged, name,
                     name + " failed the audit and will be healed" + DescribeDivergence(members()));
    }
  }
  members().Disband();
  log_.RecordStart(std::move(next));
  phase_.emplace<Running>(
      Running{Epoch(record(), Membership(record(), roster_.TakeIntoQuorum()), std::nullopt)});

  const JobView job = view();
  admission_.OnStart(job.members, start.new_lineage);
  JobStats::OnEpochStart(job);
  if (!rollback.empty()) EmitOnceStored(Event::Kind::kRolledBack, "", rollback);
  EmitOnceStored(Event::Kind::kFormed, "",
                 absl::StrCat("epoch ", job.plan().epoch(), " starts at step ", job.step(),
                              " with ", DescribeMembers(job), DescribeShares(job)));
  if (!log_.Store()) return true;
  OnStored();
  PrepareNewPlan();
  // The sooner the store has this as the running epoch, the less a successor has to find out.
  if (view().running() && !log_.writing()) log_.Probe();
  return true;
}

// Ends the run between epochs: as finished if `outcome` is OK, and otherwise as failed.
void Job::Close(const absl::Status& outcome) {
  if (outcome.ok()) {
    finishing_ = false;
    log_.RecordFinish(view().step());
    EmitOnceStored(Event::Kind::kFinished, "",
                   absl::StrCat("finished after ", view().step(), " steps"));
  } else {
    log_.RecordFailure(outcome);
    EmitOnceStored(Event::Kind::kFailed, "",
                   absl::StrCat("the job has failed: ", outcome.message()));
  }
  admission_.OnClose();
  Store();
}

void Job::Store() {
  if (log_.Store()) OnStored();
}

// No decision needs this write, so it is made only when it can be in the way of none.
void Job::RefreshRecord() {
  if (!log_.stale() || log_.storing() || log_.writing() || record().has_prepared()) return;
  const JobView job = view();
  if (job.running() && !job.recovering() && job.store_works()) log_.Probe();
}

size_t Job::Answer(const RanksRef& to) {
  std::vector<Send> answers = AnswersFor(view(), to);
  for (Send& answer : answers) {
    if (answer.message.has_quorum()) {
      for (const SessionId session : answer.to) roster_.OnQuorumSent(session);
    }
    leader_.Post(std::move(answer));
  }
  return answers.size();
}

void Job::AnswerAll(Replica& replica) {
  Answer(RanksWhoseReport(replica, [](const v1::Report&) { return true; }));
}

// Answers the ranks that asked for something while the store was busy, a limited number at a time.
void Job::AnswerSome() {
  const auto asks = [](const v1::Report& report) { return report.has_join() || report.finished(); };
  SendInTurns(roster_, answer_from_, leader_.config.answers_at_once,
              [&](Replica& replica) { return Answer(RanksWhoseReport(replica, asks)); });
}

void Job::AnnounceHolds() {
  for (auto& [replica, text] : admission_.TakeHolds()) {
    Emit(Event::Kind::kHeldBack, std::move(replica), std::move(text));
  }
}

void Job::AnnounceVerdict() {
  const std::optional<StoredRecord> stored = log_.stored();
  INVARIANT(stored.has_value());
  leader_.Post(VerdictForMembers(view(), *stored));
}

void Job::AnnounceCommit() {
  AnnounceVerdict();
  log_.Emit(stats_.OnCommit(view()));
}

void Job::Emit(Event::Kind kind, std::string replica, std::string text) {
  log_.Emit(view().MakeEvent(kind, std::move(replica), std::move(text)));
}

void Job::EmitOnceStored(Event::Kind kind, std::string replica, std::string text) {
  log_.EmitOnceStored(view().MakeEvent(kind, std::move(replica), std::move(text)));
}

JobView Job::view() const {
  const auto* running = std::get_if<Running>(&phase_);
  const auto* forming = std::get_if<Forming>(&phase_);
  return {.leader = leader_,
          .log = log_,
          .roster = roster_,
          .admission = admission_,
          .members = running   ? running->epoch.members()
                     : forming ? forming->members
                               : std::get<Loading>(phase_).nobody,
          .metrics = metrics_,
          .epoch = running ? &running->epoch : nullptr,
          .survey = survey_ ? &*survey_ : nullptr,
          .waiting_for = forming ? absl::string_view(forming->gathering.waiting_for()) : "",
          .unblocked_at = unblocked_at_,
          .all_known_at = all_known_at_,
          .finishing = finishing_};
}

Membership& Job::members() {
  INVARIANT(loaded());
  auto* running = std::get_if<Running>(&phase_);
  return running != nullptr ? running->epoch.members() : std::get<Forming>(phase_).members;
}

}  // namespace lightship::protocol
