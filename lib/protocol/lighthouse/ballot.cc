#include "lib/protocol/lighthouse/ballot.h"

#include "lib/base/invariant.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/metrics.h"
#include "lib/protocol/lighthouse/diagnosis.h"

namespace lightship::protocol {

Ballot::Ballot(const v1::JobRecord& record)
    : record_(record),
      lanes_(record.members(0).ranks_size()),
      voters_(size_t{lanes_} * record.members_size()),
      reported_of_(record.members_size()) {}

void Ballot::Record(uint32_t member, uint32_t rank, const std::shared_ptr<const v1::Report>& report,
                    uint32_t place) {
  INVARIANT(member < reported_of_.size() && rank < lanes_);
  Voter& voter = voters_[member * lanes_ + rank];
  if (!voter.reported) {
    voter.reported = true;
    ++reported_;
    ++reported_of_[member];
  }
  if (report->epoch() != record_.plan().epoch()) return;
  // Rule 6: a rank in a later round proves that the earlier ones were committed.
  if (report->round() > round_) Open(report->round());
  if (report->round() < round_ || !report->has_vote() || voter.voted) return;
  voter.voted = true;
  if (report->vote().yes()) {
    voter.yes = report;
    voter.place = place;
    hashed_ = hashed_ || report->vote().has_state_hash();
    ++yes_;
    INVARIANT(yes_ <= reported_);
  } else if (!first_no_) {
    first_no_ = {member, rank, report->vote()};
  }
}

void Ballot::Open(uint64_t round) {
  INVARIANT(round > round_);
  round_ = round;
  yes_ = 0;
  hashed_ = false;
  first_no_.reset();
  for (Voter& voter : voters_) voter = {.reported = voter.reported};
}

std::optional<v1::Cause> Ballot::Mismatch() const {
  std::vector<RankView> first_in_lane(lanes_);
  RankView fullest_order;
  for (const v1::Member& member : record_.members()) {
    RankView first_in_replica;
    for (uint32_t rank = 0; rank < lanes_; ++rank) {
      const RankView view{&member.replica(), rank, yes(member.index(), rank)};
      if (view.report == nullptr) continue;
      if (first_in_lane[rank].report == nullptr) first_in_lane[rank] = view;
      // With the reports of the lane before, the comparisons would come out as they did there.
      if (rank > 0 && view.report == yes(member.index(), rank - 1) &&
          first_in_lane[rank].report == first_in_lane[rank - 1].report) {
        continue;
      }
      if (first_in_replica.report == nullptr) first_in_replica = view;
      if (fullest_order.report == nullptr) fullest_order = view;
      if (auto cause = CompareDataOrders(fullest_order, view)) return cause;
      if (view.report->data_order().size() > fullest_order.report->data_order().size()) {
        fullest_order = view;
      }
      for (const Group group : {Group::kLane, Group::kGradients, Group::kReplica}) {
        const RankView& other = group == Group::kReplica ? first_in_replica : first_in_lane[rank];
        if (auto cause = CompareVotes(other, view, group)) return cause;
      }
    }
  }
  return std::nullopt;
}

std::vector<v1::Metric> Ballot::Metrics() const {
  MetricSet metrics;
  for (const Voter& voter : voters_) {
    if (voter.yes == nullptr) continue;
    const v1::Vote& vote = voter.yes->vote();
    const OwnFigures own(*voter.yes, voter.place);
    for (int i = 0; i < vote.metrics_size(); ++i) {
      metrics.Add(vote.metrics(i), own.value(i), own.weight(i));
    }
  }
  return metrics.Result();
}

}  // namespace lightship::protocol
