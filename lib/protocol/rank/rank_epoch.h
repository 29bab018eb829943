#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lib/protocol/common/group.h"
#include "lib/protocol/rank/collective_log.h"
#include "lib/protocol/rank/state_hashes.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// One epoch as a rank lives it: the quorum, the round that the rank is in, its collectives and its
// vote, and what it has heard of the outcome. Nothing in it carries over to the next epoch.
class RankEpoch {
 public:
  // Stands for the time before the first epoch. It has no round to run.
  RankEpoch() = default;
  explicit RankEpoch(v1::Quorum quorum) : quorum_(std::move(quorum)), has_round_(true) {}

  // Gives up the quorum, so that the next one can be received into the same memory.
  v1::Quorum TakeQuorum() && { return std::move(quorum_); }

  // Takes what the lighthouse says of any epoch. True if that is the news of this one's ending.
  bool OnVerdict(const v1::Verdict& verdict);

  // The lighthouse may be a new one, so reports carry the last commit's metrics until the next.
  void OnNewSession() { reports_metrics_ = true; }

  // Each marks the groups as failed for the rest of the epoch. False if they already were.
  bool CancelLane();
  bool CancelReplica();

  CollectiveLog& log(Group group) { return logs_[static_cast<int>(group)]; }
  const CollectiveLog& log(Group group) const { return logs_[static_cast<int>(group)]; }
  // The round has no more collectives. None may be running.
  void CloseGroups();

  // Keeps the hashes of the replicated state for this round's audit, or forgets them.
  void SetStateHashes(std::optional<StateHashes> hashes) { hashes_ = std::move(hashes); }
  void SetDataOrder(std::string text) { data_order_ = std::move(text); }

  // A round has one vote, which never changes. A yes carries the state's hash, if it has one.
  void VoteYes(std::vector<v1::Metric> metrics);
  void VoteNo(v1::Cause cause, const std::string& suspect);

  // Says why the round was not committed, once that is known.
  std::string DescribeRefusal() const;
  // The metrics of the round, which has been committed. Empty if they were not heard.
  std::vector<v1::Metric> MetricsOfRound() const;
  // Leaves the round, whose verdict the trainer is about to get.
  void CloseRound();

  // Puts the epoch's part into a report, or into a request to join the next epoch.
  void Describe(v1::Report& report) const;
  void Describe(v1::Join& join) const;

  const v1::Quorum& quorum() const { return quorum_; }
  const v1::Plan& plan() const { return quorum_.plan(); }
  // The round that the rank is in, or will start next.
  uint64_t round() const { return round_; }
  // The rank still has a round of this epoch to run. That may be one that is known to be aborted.
  bool has_round() const { return has_round_; }
  bool round_committed() const { return round_ < commits_; }
  const std::optional<v1::Ending>& ending() const { return ending_; }
  bool voted() const { return vote_.has_value(); }
  bool voted_yes() const { return voted() && vote_->yes(); }
  bool lane_cancelled() const { return lane_cancelled_; }

 private:
  v1::Quorum quorum_;
  uint64_t round_ = 0;
  bool has_round_ = false;

  // What the lighthouse has said.
  uint64_t commits_ = 0;
  std::vector<v1::Metric> metrics_;
  bool reports_metrics_ = false;
  std::optional<v1::Ending> ending_;

  std::array<CollectiveLog, kGroupCount> logs_;
  bool lane_cancelled_ = false;
  bool replica_cancelled_ = false;
  std::optional<StateHashes> hashes_;
  std::string data_order_;
  std::optional<v1::Vote> vote_;
  v1::Cause::Kind refusal_ = v1::Cause::KIND_UNSPECIFIED;  // Of the last round's vote, if a no.
};

}  // namespace lightship::protocol
