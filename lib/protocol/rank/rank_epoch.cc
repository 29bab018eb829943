#include "lib/protocol/rank/rank_epoch.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"

namespace lightship::protocol {

bool RankEpoch::OnVerdict(const v1::Verdict& verdict) {
  if (verdict.epoch() == 0 || verdict.epoch() != plan().epoch() || ending_) return false;
  if (verdict.commits() > commits_) {
    commits_ = verdict.commits();
    metrics_.assign(verdict.metrics().begin(), verdict.metrics().end());
    reports_metrics_ = false;
  }
  if (verdict.has_ending()) ending_ = verdict.ending();
  return verdict.has_ending();
}

bool RankEpoch::CancelLane() {
  log(Group::kLane).Fail();
  log(Group::kGradients).Fail();
  return !std::exchange(lane_cancelled_, true);
}

bool RankEpoch::CancelReplica() {
  log(Group::kReplica).Fail();
  return !std::exchange(replica_cancelled_, true);
}

void RankEpoch::CloseGroups() {
  for (CollectiveLog& log : logs_) {
    INVARIANT(log.running() == 0);
    log.Close();
  }
}

void RankEpoch::VoteYes(std::vector<v1::Metric> metrics) {
  INVARIANT(!voted());
  vote_.emplace().set_yes(true);
  if (hashes_) {
    vote_->set_state_hash(hashes_->combined());
    vote_->set_hashed_sample(hashes_->method().sample);
    vote_->set_hashed_beside_compute(hashes_->method().beside_compute);
  }
  for (v1::Metric& metric : metrics) *vote_->add_metrics() = std::move(metric);
}

void RankEpoch::VoteNo(v1::Cause cause, const std::string& suspect) {
  INVARIANT(!voted());
  *vote_.emplace().mutable_cause() = std::move(cause);
  vote_->set_suspect(suspect);
}

std::string RankEpoch::DescribeRefusal() const {
  std::string text = ending_ ? ending_->cause().text() : "this rank has left the job";
  if (voted() && !absl::StrContains(text, vote_->cause().text())) {
    absl::StrAppend(&text, "; the first error on this rank: ", vote_->cause().text());
  }
  return text;
}

std::vector<v1::Metric> RankEpoch::MetricsOfRound() const {
  return commits_ == round_ + 1 ? metrics_ : std::vector<v1::Metric>();
}

void RankEpoch::CloseRound() {
  if (!round_committed()) {
    has_round_ = false;
  } else if (ending_ && ending_->kind() == v1::Ending::KIND_CLEAN) {
    has_round_ = round_ + 1 < commits_;
  }
  ++round_;
  refusal_ = voted() ? vote_->cause().kind() : v1::Cause::KIND_UNSPECIFIED;
  vote_.reset();
  for (CollectiveLog& log : logs_) log.Settle();
}

void RankEpoch::Describe(v1::Report& report) const {
  report.set_history(plan().history());
  report.set_epoch(plan().epoch());
  report.set_round(round_);
  report.set_ended(ending_.has_value());
  report.set_commits(commits_);
  report.set_ended_cleanly(ending_ && ending_->kind() == v1::Ending::KIND_CLEAN);
  if (reports_metrics_) report.mutable_metrics()->Add(metrics_.begin(), metrics_.end());
  if (vote_) *report.mutable_vote() = *vote_;
  if (vote_ || ending_) report.set_data_order(data_order_);
  const auto& [lane, replica, gradients] = logs_;
  if (lane.used()) *report.mutable_lane() = lane.progress();
  if (replica.used()) *report.mutable_replica() = replica.progress();
  if (gradients.used()) *report.mutable_gradients() = gradients.progress();
}

void RankEpoch::Describe(v1::Join& join) const {
  join.set_refusal(refusal_);
  if (hashes_ && ending_ && ending_->cause().kind() == v1::Cause::KIND_AUDIT) {
    hashes_->CopyTo(*join.mutable_hashes());
  }
}

}  // namespace lightship::protocol
