#include "lib/protocol/rank/rank.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/ledger.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/peers.h"
#include "lib/protocol/common/validate.h"

namespace lightship::protocol {
namespace {

// How long a draining rank waits for a lighthouse to let it out of its epoch. That covers a
// failover with a lease of 2 s, and leaves most of a scheduler's grace period for saving the state.
constexpr Duration kLongestUnheardDrain = std::chrono::seconds(5);

}  // namespace

v1::Cause::Kind RefusalFor(const absl::Status& failure) {
  if (absl::IsFailedPrecondition(failure)) return v1::Cause::KIND_MISMATCH;
  const bool not_ours = absl::IsUnavailable(failure) || absl::IsAborted(failure);
  return not_ours ? v1::Cause::KIND_LINK : v1::Cause::KIND_VETO;
}

Rank::Rank(v1::Hello identity, Duration lighthouse_timeout, Time now)
    : link_(std::move(identity), lighthouse_timeout, now) {}

RankEffects Rank::TakeEffects() { return std::exchange(effects_, {}); }

void Rank::OnStreamOpened(Time now) {
  link_.Advance(now);
  if (!stopped()) link_.OnStreamOpened(effects_);
}

void Rank::OnStreamClosed(const std::string& why, Time now) {
  link_.Advance(now);
  link_.OnStreamClosed(why);
}

void Rank::OnHungUp() {
  if (link_.open()) link_.HangUp("it closed the session", effects_);
}

void Rank::Tick(Time now) {
  link_.Advance(now);
  if (stopped()) return;
  if (const absl::Status timeout = link_.CheckTimeout(); !timeout.ok()) return Fail(timeout);
  // A rank that is in no epoch needs no lighthouse's permission to leave.
  const bool outside = !admitted() || asking_to_join();
  if (drain_ && link_.unserved(outside ? Duration() : kLongestUnheardDrain)) {
    left_unheard_ = true;
    if (!outside) effects_.warnings.emplace_back("draining without a lighthouse, as none answers");
    return Stop(MakeDismissal(v1::Dismissal::KIND_DRAINED));
  }
  const Duration patience =
      drain_ ? kLongestUnheardDrain : std::chrono::milliseconds(settings().straggler_timeout_ms());
  if (audit_ && audit_->GiveUpAfter(patience, link_.now())) {
    // Only the primary is about to save.
    (quorum().member().index() == 0 ? effects_.warnings : effects_.notices)
        .push_back(absl::StrCat("step ", position_.step(),
                                " goes unaudited here, as not all replicas reached it in ",
                                base::FormatDuration(patience)));
  }
  if (proposed_at_ && link_.now() - *proposed_at_ >= patience) proposed_at_.reset();
  if (link_.Tick(plan().members(), effects_)) SendReport(/*heartbeat=*/true);
}

void Rank::OnMessage(const v1::LighthouseMessage& message, Time now) {
  link_.Advance(now);
  if (stopped() || !link_.open()) return;
  if (message.has_dismissal()) {
    Stop(message.dismissal());
    if (error().ok() && !dismissal_->text().empty())
      effects_.warnings.push_back(dismissal_->text());
    return;
  }
  const absl::StatusOr<bool> from_leader = link_.OnMessage(message, effects_);
  if (!from_leader.ok()) return Fail(from_leader.status());
  if (!*from_leader) return;
  if (message.has_welcome()) {
    epoch_.OnNewSession();
    SendReport(/*heartbeat=*/false);
  }
  if (message.has_quorum()) OnQuorum(message.quorum());
  if (message.has_verdict()) OnVerdict(message.verdict());
  if (message.has_cancel()) OnCancel(message.cancel());
  if (message.has_pulse()) OnPulse(message.pulse());
  if (message.has_link_test()) OnLinkTest(message.link_test());
}

void Rank::OnQuorum(const v1::Quorum& quorum) {
  if (!asking_to_join() || quorum.plan().epoch() <= plan().epoch()) return;
  std::optional<v1::Quorum> own =
      QuorumOfRank(quorum, link_.identity().rank(), settings().ranks_per_replica());
  if (!own || !Validate(*own).ok()) {
    return link_.HangUp("the lighthouse sent a malformed quorum", effects_);
  }
  link_.NoteEpoch(quorum.plan().epoch());
  offer_ = *std::move(own);
  offered_ = true;
}

void Rank::OnVerdict(const v1::Verdict& verdict) {
  if (!epoch_.OnVerdict(verdict)) return;
  if (listed(verdict.ending().diverged())) position_.set_damaged(true);
  if (verdict.ending().audit_again()) {
    audit_again_step_ = StepAfter(plan(), verdict.commits());
    audit_before_compute_ = true;
  }
  // The difference is real, so it was not the trainer's doing.
  if (verdict.ending().cause().kind() == v1::Cause::KIND_AUDIT) audit_before_compute_ = false;
  CancelLaneIfAborted();
}

void Rank::OnCancel(const v1::Cancel& cancel) {
  // An update that is only late is worth finishing, since to cancel it would damage the state.
  const bool only_late = cancel.cause().kind() == v1::Cause::KIND_STRAGGLER;
  if (cancel.replica_group() && only_late && applying_update_) return;
  if (cancel.epoch() == 0 || cancel.epoch() != plan().epoch()) return;
  const absl::Status why = StatusOf(cancel.cause());
  cancel.replica_group() ? CancelReplica(why) : CancelLane(why, cancel.cause().kind());
}

void Rank::OnPulse(const v1::Pulse& pulse) {
  if (pulse.has_audit() && audit_ && pulse.audit().step() == position_.step() &&
      audit_->OnAnswer(pulse.audit())) {
    SendReport(/*heartbeat=*/false);
  }
  if (pulse.has_choice() && proposed_at_ && pulse.choice().topic() == proposal_.topic()) {
    if (pulse.choice().has_value()) proposal_ = pulse.choice();
    proposed_at_.reset();
  }
  if (pulse.step() > 0) link_.NoteJobStep(pulse.step());
  if (pulse.lease_lapsed() || pulse.waiting_for() == waiting_for_) return;
  waiting_for_ = pulse.waiting_for();
  if (!waiting_for_.empty()) effects_.notices.push_back(waiting_for_);
}

void Rank::OnLinkTest(const v1::LinkTest& test) {
  if (test.id() == 0 || std::cmp_greater(test.partners_size(), kFullMeshLimit)) return;
  if (std::exchange(link_test_, test.id()) != test.id()) {
    effects_.link_test = test;
  } else if (links_.test() == test.id()) {
    OnLinksTested(links_);  // The lighthouse would not ask again if it had heard the result.
  }
}

void Rank::OnLinksTested(v1::LinkResult result) {
  if (result.test() != link_test_) return;
  links_ = std::move(result);
  links_.set_error(base::Printable(links_.error(), kMaxTextBytes));
  if (v1::Report* report = SendReport(/*heartbeat=*/false)) *report->mutable_links() = links_;
}

v1::Report* Rank::SendReport(bool heartbeat) {
  if (!link_.welcomed() || stopped()) return nullptr;
  v1::Report& report = link_.NewReport(heartbeat, effects_);
  epoch_.Describe(report);
  if (report.vote().yes()) {
    report.mutable_vote()->set_compute_us(compute_time_ / std::chrono::microseconds(1));
  }
  *report.mutable_position() = position_;
  report.set_parked(phase_ == Phase::kParked);
  report.set_finished(phase_ == Phase::kFinishing);
  report.set_between_rounds(phase_ == Phase::kBetween && applying_update_);
  if (audit_) audit_->Describe(*report.mutable_audit());
  if (proposed_at_) *report.mutable_proposal() = proposal_;
  if (proposed_at_ && position_.damaged()) report.mutable_proposal()->clear_value();
  report.set_drain(drain_);
  report.set_heal_bytes(heal_bytes_);
  // A quick heal is over before the first heartbeat, so the vote on it carries its figures too.
  if (quorum().has_plan() && part() >= Part::kHealer &&
      (rolled_ || !up_to_date() || epoch_.round() == 0)) {
    *report.mutable_heal() = heal_progress_;
  }
  report.set_rolling(part() == Part::kRolling);
  report.set_caught_up(caught_up_);
  report.set_last_heal_blocks(last_heal_blocks_);
  report.set_collective_bytes(collective_bytes_);
  report.set_uses_nccl(uses_nccl_);
  report.set_excused(excused_);
  if (until_) report.set_until(*until_);
  if (!asking_to_join()) return &report;
  v1::Join& join = *report.mutable_join();
  epoch_.Describe(join);
  *join.mutable_ledger() = ledger_;
  join.mutable_held()->Add(work_.batches.begin(), work_.batches.end());
  join.set_spoiled(work_.spoiled);
  join.set_own_collectives(work_.own_collectives);
  return &report;
}

void Rank::Stop(v1::Dismissal dismissal) {
  if (stopped()) return;
  dismissal_ = std::move(dismissal);
  // With no lighthouse to end it, a collective could wait for ever.
  const absl::Status why =
      error().ok() ? absl::FailedPreconditionError("this rank has left the job") : error();
  CancelLane(why);
  CancelReplica(why);
}

void Rank::Fail(const absl::Status& why) { Stop(MakeDismissal(why)); }

bool Rank::left_primary_in_doubt() const {
  if (!dismissal_ || dismissal_->kind() != v1::Dismissal::KIND_DRAINED) return false;
  if (plan().epoch() == 0 || (contributing() && quorum().member().index() == 0)) return false;
  const std::optional<v1::Ending>& ending = epoch_.ending();
  return !ending || ending->kind() != v1::Ending::KIND_CLEAN || !listed(ending->drained());
}

absl::Status Rank::error() const {
  if (!dismissal_ || dismissal_->kind() == v1::Dismissal::KIND_FINISHED ||
      dismissal_->kind() == v1::Dismissal::KIND_DRAINED) {
    return absl::OkStatus();
  }
  const int code = dismissal_->code();
  const bool known = code > 0 && code <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(code) : absl::StatusCode::kInternal,
          dismissal_->text()};
}

void Rank::Restore(const v1::SavedProgress& progress) {
  INVARIANT(phase_ == Phase::kBetween);
  if (quorum().has_plan()) return;
  position_.set_step(progress.step());
  ledger_ = progress.ledger();
}

v1::SavedProgress Rank::Save() const {
  v1::SavedProgress progress;
  progress.set_step(position_.step());
  *progress.mutable_ledger() = ledger_;
  return progress;
}

void Rank::Begin() {
  INVARIANT(phase_ == Phase::kBetween);
  phase_ = Phase::kJoining;
  applying_update_ = false;
  if (epoch_.has_round()) return;
  if (epoch_.ending() && listed(epoch_.ending()->drained())) {
    Stop(MakeDismissal(v1::Dismissal::KIND_DRAINED));
  }
  SendReport(/*heartbeat=*/false);
}

absl::StatusOr<Rank::Start> Rank::PollBegin() {
  INVARIANT(phase_ == Phase::kJoining);
  if (stopped()) {
    phase_ = Phase::kBetween;
    if (!error().ok()) return error();
    if (dismissal_->kind() == v1::Dismissal::KIND_DRAINED) return Start::kDrained;
    const bool has_last_state = holds_committed_state() &&
                                position_.lineage() == dismissal_->lineage() &&
                                position_.step() == dismissal_->step();
    return has_last_state ? Start::kFinished : Start::kFinishedElsewhere;
  }
  if (epoch_.has_round()) {
    EnterRound();
    return Start::kSameEpoch;
  }
  if (!offered_) return Start::kPending;
  EnterEpoch();
  return Start::kNewEpoch;
}

void Rank::EnterEpoch() {
  const bool lane_failed =
      epoch_.log(Group::kLane).failed() || epoch_.log(Group::kGradients).failed();
  const bool replica_failed = epoch_.log(Group::kReplica).failed();
  offer_ = std::exchange(epoch_, RankEpoch(std::move(offer_))).TakeQuorum();
  offered_ = false;
  effects_.cancel_lane = effects_.cancel_replica = absl::OkStatus();
  waiting_for_.clear();
  if (!plan().heal_only()) work_.spoiled = false;
  // Gradients belong to the lineage that they were computed in.
  if (position_.lineage() != plan().lineage()) work_.batches.clear();
  // The source of a new lineage starts it with the state that it has.
  if (part() <= Part::kSpare && !plan().lineage_goes_on()) position_.set_lineage(plan().lineage());
  rolled_ = rolled_ && position_.lineage() == plan().lineage() && position_.step() == plan().step();
  caught_up_ = caught_up_ && rolled_;
  // An epoch that is over already fetches nothing, so it must not cost the rank its state.
  starts_rolling_ = false;
  if (part() == Part::kRolling && !quorum().secret().empty()) {
    starts_rolling_ = !std::exchange(rolled_, true);
    TakePlanPosition();
    position_.set_damaged(true);
  }
  link_.NoteJobStep(plan().step());
  if (!plan().rollback().empty()) effects_.notices.push_back(plan().rollback());
  EnterRound();
  if (quorum().secret().empty()) {
    const absl::Status late = absl::AbortedError("the epoch ended before this rank heard of it");
    CancelLane(late);
    CancelReplica(late);
  }
  // The quorum may have been planned before the lighthouse knew what has become of this rank.
  const absl::Status broken = absl::AbortedError("the group has failed in the epoch before");
  if (lane_failed && plan().keeps_lane_groups()) CancelLane(broken);
  if (replica_failed && quorum().member().keeps_replica_group()) CancelReplica(broken);
  if (part() <= Part::kSpare && !up_to_date()) {
    Refuse(v1::Cause::KIND_LINK, "this rank lacks the step's state");
  }
  // The answer to this brings anything that was said of the epoch before the trainer entered it.
  SendReport(/*heartbeat=*/false);
}

void Rank::EnterRound() {
  phase_ = Phase::kInRound;
  epoch_.SetStateHashes(std::nullopt);
  epoch_.SetDataOrder("");
  CancelLaneIfAborted();
}

void Rank::CancelLaneIfAborted() {
  const std::optional<v1::Ending>& ending = epoch_.ending();
  if (!ending || ending->kind() == v1::Ending::KIND_CLEAN) return;
  // If nothing went wrong, collectives between steps can still complete.
  if (Benign(ending->cause()) && phase_ != Phase::kInRound) return;
  CancelLane(StatusOf(ending->cause()), ending->cause().kind());
}

void Rank::CancelLane(const absl::Status& why, v1::Cause::Kind cause) {
  if (!epoch_.CancelLane()) return;
  effects_.cancel_lane = why;
  effects_.lane_is_well = cause == v1::Cause::KIND_VETO || cause == v1::Cause::KIND_AUDIT ||
                          cause == v1::Cause::KIND_MEMBERSHIP;
}

void Rank::CancelReplica(const absl::Status& why) {
  if (epoch_.CancelReplica()) effects_.cancel_replica = why;
}

void Rank::Healed() {
  INVARIANT(phase_ == Phase::kInRound && epoch_.round() == 0 && part() == Part::kHealer);
  rolled_ = caught_up_ = false;
  heal_progress_.Clear();
  TakePlanPosition();
}

void Rank::TakePlanPosition() {
  audit_.reset();
  position_.Clear();
  position_.set_lineage(plan().lineage());
  position_.set_step(plan().step());
  ledger_ = plan().ledger();
  work_.batches.clear();
  work_.spoiled = false;
}

void Rank::SetDataOrder(const std::string& text) {
  if (phase_ == Phase::kInRound) epoch_.SetDataOrder(base::Printable(text, kMaxTextBytes));
}

bool Rank::can_start_audit() const {
  return audits() && !audit_ && applying_update_ && phase_ == Phase::kBetween && !stopped() &&
         !position_.damaged() && HoldersAfter(plan(), 1) > 1 &&
         link_.leader_offers(kAuditCapability);
}

void Rank::StartAudit(std::vector<v1::StateHash> hashes) {
  audit_.emplace(StateHashes(std::move(hashes), {}, plan().chunks()), link_.now());
  SendReport(/*heartbeat=*/false);
}

std::optional<v1::AuditAnswer> Rank::PollAudit() const {
  if (audit_ && (audit_->answer() || !stopped())) return audit_->answer();
  return v1::AuditAnswer();
}

void Rank::Propose(uint64_t topic, std::string value) {
  proposal_.set_topic(topic);
  proposal_.set_value(std::move(value));
  if (!(applying_update_ || phase() == Phase::kInRound) ||
      proposal_.value().size() > kMaxProposalBytes || !link_.leader_offers(kChoicesCapability)) {
    return;
  }
  proposed_at_ = link_.now();
  SendReport(/*heartbeat=*/false);
}

std::optional<std::string> Rank::PollChoice() const {
  return proposed_at_ && !stopped() ? std::nullopt : std::optional(proposal_.value());
}

void Rank::Complete(Group group, const absl::Status& result, const std::string& suspect) {
  CollectiveLog& log = epoch_.log(group);
  log.Complete();
  if (result.ok()) return;
  log.Fail();
  // The update may now be applied on some of the replica's ranks and not on others.
  if (group == Group::kReplica && applying_update_ && settings().ranks_per_replica() > 1) {
    position_.set_damaged(true);
    rolled_ = caught_up_ = false;
  }
  // What was computed may depend on a collective of the trainer's own.
  if (group != Group::kGradients && phase_ == Phase::kInRound) work_.spoiled = true;
  Refuse(RefusalFor(result), std::string(result.message()), suspect);
}

void Rank::Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect) {
  if (!epoch_.has_round() || epoch_.voted_yes()) return;
  if (kind != v1::Cause::KIND_LINK && phase_ == Phase::kInRound && !plan().heal_only()) {
    work_.spoiled = true;
  }
  if (epoch_.voted()) return;
  epoch_.VoteNo(MakeCause(kind, text), suspect);
  if (!epoch_.ending()) SendReport(/*heartbeat=*/false);
  // Peers that cannot complete their collectives cannot vote yes, even if no lighthouse hears this.
  if (kind == v1::Cause::KIND_VETO)
    CancelLane(absl::AbortedError("this rank vetoed: " + text), kind);
}

void Rank::Vote(std::vector<v1::Metric> metrics) {
  INVARIANT(phase_ == Phase::kInRound);
  const bool open = !epoch_.ending();
  if (open && !up_to_date()) Refuse(v1::Cause::KIND_LINK, "this rank lacks the step's state");
  if (open && epoch_.lane_cancelled()) Refuse(v1::Cause::KIND_LINK, "the step was cancelled");
  phase_ = Phase::kParked;
  epoch_.CloseGroups();
  if (!open) return;
  if (!epoch_.voted()) epoch_.VoteYes(std::move(metrics));
  SendReport(/*heartbeat=*/false);
}

std::optional<absl::StatusOr<bool>> Rank::PollVerdict() {
  INVARIANT(phase_ == Phase::kParked);
  // If the round was committed without this rank's yes, the rank was dropped in a failover. It
  // applies nothing, and will be healed.
  if (epoch_.round_committed()) return Conclude(epoch_.voted_yes());
  const std::optional<v1::Ending>& ending = epoch_.ending();
  if (!ending && !stopped()) return std::nullopt;
  const bool unknown = epoch_.voted_yes() && !plan().heal_only() && !left_unheard_ &&
                       (!ending || ending->kind() == v1::Ending::KIND_UNKNOWN);
  Conclude(false);
  if (!ending && !error().ok()) return error();
  if (!unknown) return false;
  const absl::Status lost = absl::UnknownError(absl::StrCat(
      "the verdict on step ", position_.step(), " cannot be learned any more: ", refusal_));
  // Its siblings may have heard the verdict, and be a step ahead.
  if (settings().ranks_per_replica() > 1) Fail(lost);
  return lost;
}

bool Rank::Conclude(bool commit) {
  if (!plan().heal_only()) commit ? ApplyCommit() : ApplyRefusal();
  epoch_.CloseRound();
  phase_ = Phase::kBetween;
  return commit;
}

void Rank::ApplyCommit() {
  position_.set_step(attempted_step() + 1);
  link_.NoteJobStep(position_.step());
  ledger_ = LedgerAfter(plan(), epoch_.round() + 1);
  work_.batches.clear();
  work_.own_collectives = false;
  audit_.reset();
  starts_rolling_ = false;
  refusal_.clear();
  metrics_ = epoch_.MetricsOfRound();
  applying_update_ = true;
}

void Rank::ApplyRefusal() {
  const v1::Progress lane = epoch_.log(Group::kLane).progress();
  if (lane.issued() > lane.settled()) work_.own_collectives = true;
  work_.batches = epoch_.round_committed() ? std::vector<uint64_t>() : batches();
  const std::optional<v1::Ending>& ending = epoch_.ending();
  if (ending && ending->cause().kind() == v1::Cause::KIND_MISMATCH) work_.spoiled = true;
  refusal_ = epoch_.DescribeRefusal();
}

void Rank::Finish() {
  INVARIANT(phase_ == Phase::kBetween || phase_ == Phase::kInRound);
  phase_ = Phase::kFinishing;
  SendReport(/*heartbeat=*/false);
}

uint64_t Rank::attempted_step() const {
  return epoch_.has_round() ? StepAfter(plan(), epoch_.round()) : position_.step();
}

bool Rank::holds_committed_state() const {
  const std::optional<v1::Ending>& ending = epoch_.ending();
  const bool no_majority =
      ending && ending->cause().kind() == v1::Cause::KIND_AUDIT && ending->diverged().empty();
  return position_.lineage() != 0 && !position_.damaged() && !no_majority &&
         !(audit_ && audit_->doubted());
}

bool Rank::up_to_date() const {
  return (!position_.damaged() || part() == Part::kRolling) &&
         position_.lineage() == plan().lineage() && position_.step() == attempted_step();
}

bool Rank::must_serve() const {
  if (!contributing() || !up_to_date() || quorum().secret().empty()) return false;
  if (!plan().chunks()) return epoch_.round() == 0 && !quorum().joiners().empty();
  return HoldersAfter(plan(), epoch_.round()) < plan().members();
}

bool Rank::audit_requested() const {
  return audit_step_ == attempted_step() || audit_again_step_ == attempted_step();
}

bool Rank::whole_audit_due() const {
  return audit_requested() || (audit_ && audit_->found_difference());
}

bool Rank::audit_due() const {
  if (!audits() || plan().heal_only() || HoldersAfter(plan(), 1) <= 1 || part() == Part::kRolling) {
    return false;
  }
  // A heal in chunks hashes all the state in its step already. The next step's audit comes before
  // the joiner has contributed to anything.
  const bool healing =
      plan().chunks() && HoldersAfter(plan(), epoch_.round()) < HoldersAfter(plan(), 1);
  return whole_audit_due() || (attempted_step() < plan().audit_until() && !healing) ||
         attempted_step() % settings().audit_every() == 0;
}

StateHashes::Method Rank::audit_method() const {
  return {.sample = plan().chunks() && !whole_audit_due(),
          .beside_compute = plan().chunks() && !audit_before_compute_};
}

std::vector<uint64_t> Rank::batches() const {
  return BatchesOf(plan(), quorum().member(), epoch_.round());
}

// A rank that has been offered a quorum stops asking, or it could be named in two.
bool Rank::asking_to_join() const {
  return phase_ == Phase::kJoining && !epoch_.has_round() && !offered_;
}

bool Rank::listed(const google::protobuf::RepeatedPtrField<std::string>& replicas) const {
  return std::ranges::find(replicas, link_.identity().replica()) != replicas.end();
}

}  // namespace lightship::protocol
