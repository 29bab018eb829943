// The half of Rank that faces the trainer: rounds, votes and verdicts.

#include "lib/protocol/rank/rank.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/ledger.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

uint64_t Combine(uint64_t hash, uint64_t more) {
  return XXH3_64bits_withSeed(&more, sizeof more, hash);
}

v1::Cause::Kind KindOf(const absl::Status& failure) {
  if (absl::IsFailedPrecondition(failure)) return v1::Cause::KIND_MISMATCH;
  const bool not_ours = absl::IsUnavailable(failure) || absl::IsAborted(failure);
  return not_ours ? v1::Cause::KIND_LINK : v1::Cause::KIND_VETO;
}

}  // namespace

void Rank::Restore(const v1::SavedProgress& progress) {
  INVARIANT(phase_ == Phase::kBetween);
  if (quorum_.has_plan()) return;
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
  just_committed_ = false;
  if (in_epoch_) return;
  if (ending_ && listed(ending_->drained())) Stop(MakeDismissal(v1::Dismissal::KIND_DRAINED));
  SendReport(/*heartbeat=*/false);
}

absl::StatusOr<Rank::Start> Rank::PollBegin() {
  INVARIANT(phase_ == Phase::kJoining);
  if (stopped()) {
    phase_ = Phase::kBetween;
    if (!error().ok()) return error();
    return dismissal_->kind() == v1::Dismissal::KIND_DRAINED ? Start::kDrained
                                                             : Start::kFinishedElsewhere;
  }
  if (in_epoch_) {
    EnterRound();
    return Start::kSameEpoch;
  }
  if (!offered_) return Start::kPending;
  EnterEpoch();
  return Start::kNewEpoch;
}

void Rank::EnterEpoch() {
  quorum_.Swap(&offer_);
  offered_ = false;
  round_ = commits_ = 0;
  ending_.reset();
  in_epoch_ = true;
  lane_cancelled_ = replica_cancelled_ = false;
  effects_.cancel_lane = effects_.cancel_replica = absl::OkStatus();
  logs_ = {};
  vote_.reset();
  first_error_.clear();
  waiting_for_.clear();
  if (!quorum_.plan().heal_only()) spoiled_ = false;
  // Gradients belong to the lineage that they were computed in.
  if (position_.lineage() != quorum_.plan().lineage()) held_.clear();
  // The source of a new lineage starts it with the state that it has.
  if (contributing()) position_.set_lineage(quorum_.plan().lineage());
  if (!quorum_.plan().rollback().empty()) effects_.notices.push_back(quorum_.plan().rollback());
  EnterRound();
  if (quorum_.secret().empty()) {
    const absl::Status late = absl::AbortedError("the epoch ended before this rank heard of it");
    CancelLane(late);
    CancelReplica(late);
  }
  // The answer brings anything that was said of the epoch before the trainer got here.
  SendReport(/*heartbeat=*/false);
}

void Rank::EnterRound() {
  phase_ = Phase::kInRound;
  hashes_.clear();
  CancelLaneIfDoomed();
}

void Rank::CancelLaneIfDoomed() {
  if (!ending_ || ending_->kind() == v1::Ending::KIND_CLEAN) return;
  // If nothing went wrong, collectives between steps can still complete.
  if (Benign(ending_->cause()) && phase_ != Phase::kInRound) return;
  CancelLane(StatusOf(ending_->cause()));
}

void Rank::CancelLane(const absl::Status& why) {
  if (std::exchange(lane_cancelled_, true)) return;
  effects_.cancel_lane = why;
  logs_[static_cast<int>(Group::kLane)].Fail();
  logs_[static_cast<int>(Group::kGradients)].Fail();
}

void Rank::CancelReplica(const absl::Status& why) {
  if (std::exchange(replica_cancelled_, true)) return;
  effects_.cancel_replica = why;
  logs_[static_cast<int>(Group::kReplica)].Fail();
}

void Rank::Healed() {
  INVARIANT(phase_ == Phase::kInRound && round_ == 0);
  position_.Clear();
  position_.set_lineage(quorum_.plan().lineage());
  position_.set_step(quorum_.plan().step());
  ledger_ = quorum_.plan().ledger();
  held_.clear();
  spoiled_ = false;
}

void Rank::SetStateHashes(std::vector<v1::StateHash> hashes) {
  hashes_ = std::move(hashes);
  // What does not fit in a request to join is folded into the last entry.
  for (; std::cmp_greater(hashes_.size(), kMaxStateHashes); hashes_.pop_back()) {
    v1::StateHash& last = hashes_[kMaxStateHashes - 1];
    last.set_name("the state that comes last by name");
    last.set_hash(Combine(last.hash(), hashes_.back().hash()));
  }
  for (v1::StateHash& hash : hashes_) hash.set_name(base::Printable(hash.name(), kMaxTextBytes));
}

uint32_t Rank::Issue(Group group, std::string description) {
  return logs_[static_cast<int>(group)].Issue(std::move(description));
}

void Rank::Complete(Group group, const absl::Status& result, const std::string& suspect) {
  CollectiveLog& log = logs_[static_cast<int>(group)];
  log.Complete();
  if (result.ok()) return;
  log.Fail();
  // The update may now be applied on some of the replica's ranks and not on others.
  if (group == Group::kReplica && just_committed_ && identity_.settings().ranks_per_replica() > 1) {
    position_.set_damaged(true);
  }
  // What was computed may depend on a collective of the trainer's own.
  if (group != Group::kGradients && phase_ == Phase::kInRound) spoiled_ = true;
  Refuse(KindOf(result), std::string(result.message()), suspect);
}

void Rank::Refuse(v1::Cause::Kind kind, const std::string& text, const std::string& suspect) {
  if (!in_epoch_ || voted_yes()) return;
  if (kind != v1::Cause::KIND_LINK && phase_ == Phase::kInRound && !quorum_.plan().heal_only()) {
    spoiled_ = true;
  }
  if (vote_) return;
  vote_.emplace();
  *vote_->mutable_cause() = MakeCause(kind, text);
  vote_->set_suspect(suspect);
  first_error_ = vote_->cause().text();
  if (!ending_) SendReport(/*heartbeat=*/false);
}

void Rank::Vote(std::vector<v1::Metric> metrics) {
  INVARIANT(phase_ == Phase::kInRound);
  if (!ending_ && !up_to_date()) Refuse(v1::Cause::KIND_LINK, "this rank lacks the step's state");
  if (!ending_ && lane_cancelled_) Refuse(v1::Cause::KIND_LINK, "the step was cancelled");
  phase_ = Phase::kParked;
  for (CollectiveLog& log : logs_) {
    INVARIANT(log.running() == 0);
    log.Close();
  }
  if (ending_) return;
  if (!vote_) {
    vote_.emplace().set_yes(true);
    if (audit_due()) {
      uint64_t combined = 0;
      for (const v1::StateHash& hash : hashes_) combined = Combine(combined, hash.hash());
      vote_->set_state_hash(combined);
    }
    for (v1::Metric& metric : metrics) *vote_->add_metrics() = std::move(metric);
  }
  SendReport(/*heartbeat=*/false);
}

std::optional<absl::StatusOr<bool>> Rank::PollVerdict() {
  INVARIANT(phase_ == Phase::kParked);
  if (round_ < commits_) {
    // A rank that did not vote yes was dropped in a failover. It applies nothing, and is healed.
    if (ending_ && ending_->kind() == v1::Ending::KIND_CLEAN) in_epoch_ = round_ + 1 < commits_;
    return Conclude(voted_yes());
  }
  if (!ending_ && !stopped()) return std::nullopt;
  const bool unknown = voted_yes() && !quorum_.plan().heal_only() &&
                       (!ending_ || ending_->kind() == v1::Ending::KIND_UNKNOWN);
  const absl::Status failure = ending_ ? absl::OkStatus() : error();
  in_epoch_ = false;
  Conclude(false);
  if (!failure.ok()) return failure;
  if (!unknown) return false;
  const absl::Status lost = absl::UnknownError(absl::StrCat(
      "the verdict on step ", position_.step(), " cannot be learned any more: ", refusal_));
  // Its siblings may have heard the verdict, and be a step ahead.
  if (identity_.settings().ranks_per_replica() > 1) Fail(lost);
  return lost;
}

bool Rank::Conclude(bool commit) {
  if (!quorum_.plan().heal_only()) commit ? ApplyCommit() : ApplyRefusal();
  ++round_;
  phase_ = Phase::kBetween;
  vote_.reset();
  first_error_.clear();
  for (CollectiveLog& log : logs_) log.Settle();
  return commit;
}

void Rank::ApplyCommit() {
  own_collectives_ = false;
  position_.set_step(attempted_step() + 1);
  ledger_ = LedgerAfter(quorum_.plan(), round_ + 1);
  held_.clear();
  refusal_.clear();
  metrics_ = std::exchange(heard_metrics_, {});
  if (commits_ != round_ + 1) metrics_.clear();
  just_committed_ = true;
}

void Rank::ApplyRefusal() {
  const v1::Progress lane = logs_[static_cast<int>(Group::kLane)].progress();
  own_collectives_ = own_collectives_ || lane.issued() > lane.settled();
  held_ = round_ >= commits_ ? batches() : std::vector<uint64_t>();
  refusal_ = ending_ ? ending_->cause().text() : "this rank has left the job";
  if (ending_ && ending_->cause().kind() == v1::Cause::KIND_MISMATCH) spoiled_ = true;
  if (refusal_.find(first_error_) == std::string::npos) {
    absl::StrAppend(&refusal_, "; the first error on this rank: ", first_error_);
  }
}

void Rank::Finish() {
  INVARIANT(phase_ == Phase::kBetween || phase_ == Phase::kInRound);
  phase_ = Phase::kFinishing;
  SendReport(/*heartbeat=*/false);
}

uint64_t Rank::attempted_step() const {
  return in_epoch_ || phase_ == Phase::kParked ? StepAfter(quorum_.plan(), round_)
                                               : position_.step();
}

bool Rank::up_to_date() const {
  return !position_.damaged() && position_.lineage() == quorum_.plan().lineage() &&
         position_.step() == attempted_step();
}

bool Rank::contributing() const { return quorum_.member().index() < quorum_.plan().holders(); }

bool Rank::audit_due() const {
  const uint32_t every = identity_.settings().audit_every();
  const v1::Plan& plan = quorum_.plan();
  return every != 0 && !plan.heal_only() && plan.members() > 1 &&
         (attempted_step() < plan.audit_until() || attempted_step() % every == 0);
}

std::vector<uint64_t> Rank::batches() const {
  return BatchesOf(quorum_.plan(), quorum_.member(), round_);
}

bool Rank::listed(const google::protobuf::RepeatedPtrField<std::string>& replicas) const {
  return std::ranges::find(replicas, identity_.replica()) != replicas.end();
}

}  // namespace lightship::protocol
