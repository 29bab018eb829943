#include "lib/protocol/rank/rank_epoch.h"

#include <xxhash.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

uint64_t Combine(uint64_t hash, uint64_t more) {
  return XXH3_64bits_withSeed(&more, sizeof more, hash);
}

}  // namespace

bool RankEpoch::OnVerdict(const v1::Verdict& verdict) {
  if (verdict.epoch() == 0 || verdict.epoch() != plan().epoch() || ending_) return false;
  if (verdict.commits() > commits_) {
    commits_ = verdict.commits();
    metrics_.assign(verdict.metrics().begin(), verdict.metrics().end());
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

void RankEpoch::SetStateHashes(std::vector<v1::StateHash> hashes) {
  hashes_ = std::move(hashes);
  // What does not fit in a request to join is folded into the last entry.
  for (; std::cmp_greater(hashes_.size(), kMaxStateHashes); hashes_.pop_back()) {
    v1::StateHash& last = hashes_[kMaxStateHashes - 1];
    last.set_name("the state that comes last by name");
    last.set_hash(Combine(last.hash(), hashes_.back().hash()));
  }
  for (v1::StateHash& hash : hashes_) hash.set_name(base::Printable(hash.name(), kMaxTextBytes));
}

void RankEpoch::VoteYes(bool audited, std::vector<v1::Metric> metrics) {
  INVARIANT(!voted());
  vote_.emplace().set_yes(true);
  if (audited) {
    uint64_t combined = 0;
    for (const v1::StateHash& hash : hashes_) combined = Combine(combined, hash.hash());
    vote_->set_state_hash(combined);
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

std::vector<v1::Metric> RankEpoch::TakeMetrics() {
  if (commits_ != round_ + 1) metrics_.clear();
  return std::exchange(metrics_, {});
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
  if (vote_) *report.mutable_vote() = *vote_;
  const auto& [lane, replica, gradients] = logs_;
  if (lane.used()) *report.mutable_lane() = lane.progress();
  if (replica.used()) *report.mutable_replica() = replica.progress();
  if (gradients.used()) *report.mutable_gradients() = gradients.progress();
}

void RankEpoch::Describe(v1::Join& join) const {
  join.set_refusal(refusal_);
  if (ending_ && ending_->cause().kind() == v1::Cause::KIND_AUDIT) {
    join.mutable_hashes()->Add(hashes_.begin(), hashes_.end());
  }
}

}  // namespace lightship::protocol
