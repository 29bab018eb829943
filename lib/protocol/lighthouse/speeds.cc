#include "lib/protocol/lighthouse/speeds.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// The time of the member's slowest rank, or 0 if any rank has not given its own.
Duration ComputeTime(const Ballot& ballot, uint32_t member) {
  constexpr uint64_t kLongestUs = std::chrono::microseconds(kMaxTimeout).count();
  uint64_t longest = 0;
  for (uint32_t rank = 0; rank < ballot.lanes(); ++rank) {
    const uint64_t time = ballot.figures(member, rank).compute_us();
    if (time == 0) return {};
    longest = std::max(longest, std::min(time, kLongestUs));
  }
  return std::chrono::microseconds(longest);
}

std::string DescribePace(const Replica& replica, Duration wait) {
  const Pace& pace = replica.pace;
  const std::string time = base::FormatDuration(pace.batch_time());
  if (!pace.slow()) return absl::StrCat(replica.name, " is no longer slow, at ", time, " a batch");
  return absl::StrFormat(
      "%s is slow: it takes %s a batch, %.1f times as long as the typical replica, and the others "
      "wait %s in each step",
      replica.name, time, pace.ratio(), base::FormatDuration(wait));
}

bool Contributes(const JobView& job, const Replica& replica) {
  return job.members.survives(&replica) && *replica.member < job.plan().holders();
}

std::vector<const Pace*> PacesOf(const std::vector<const Replica*>& holders) {
  std::vector<const Pace*> paces;
  paces.reserve(holders.size());
  for (const Replica* holder : holders) paces.push_back(&holder->pace);
  return paces;
}

std::vector<uint32_t> LatestShares(const JobView& job, const std::vector<const Replica*>& holders) {
  std::vector<uint32_t> shares;
  shares.reserve(holders.size());
  for (const Replica* holder : holders) shares.push_back(ShareOf(job, *holder));
  return shares;
}

}  // namespace

void TimeRound(const JobView& job, std::vector<Event>& events) {
  // An epoch's first round may follow a heal, or use gradients that were kept from an abort.
  if (job.epoch->round() == 0) return;
  std::vector<Timing> timings;
  for (uint32_t index = 0; index < job.plan().holders(); ++index) {
    Replica* replica = job.members.replicas()[index];
    timings.push_back({.pace = replica != nullptr ? &replica->pace : nullptr,
                       .batches = MemberAt(job.record(), index).batch_count(),
                       .time = ComputeTime(job.epoch->ballot(), index)});
  }
  const std::vector<size_t> changed = CompareStep(timings);
  const Duration wait = changed.empty() ? Duration() : WaitForSlow(job);
  for (const size_t index : changed) {
    const Replica& replica = *job.members.replicas()[index];
    events.push_back(job.MakeEvent(Event::Kind::kSlow, replica.name, DescribePace(replica, wait)));
  }
}

bool IsSlow(const JobView& job, const Replica& replica) {
  return replica.pace.slow() && job.plan().holders() > 1 && Contributes(job, replica) &&
         job.roster.eligible(replica);
}

uint32_t ShareOf(const JobView& job, const Replica& replica) {
  return Contributes(job, replica) ? MemberAt(job.record(), *replica.member).batch_count() : 0;
}

Duration WaitForSlow(const JobView& job) {
  const auto is_slow = [&](const Replica* member) { return member && IsSlow(job, *member); };
  if (std::ranges::none_of(job.members.replicas(), is_slow)) return {};
  Duration slow{};
  Duration others{};
  for (const Replica* member : job.members.replicas()) {
    if (member == nullptr) continue;
    // The share may have grown since the pace was taken, so the product needs a bound.
    const int64_t share = ShareOf(job, *member);
    const Duration most = Duration(kMaxTimeout) / std::max<int64_t>(share, 1);
    Duration& longest = is_slow(member) ? slow : others;
    longest = std::max(longest, share * std::min(member->pace.batch_time(), most));
  }
  return std::max(slow - others, Duration());
}

bool WantsNewShares(const JobView& job) {
  if (!job.settings().balance_by_speed() || job.commits() < Pace::kLeastSteps) return false;
  std::vector<const Replica*> holders;
  for (const Replica* member : job.members.replicas()) {
    if (member != nullptr && Contributes(job, *member)) holders.push_back(member);
  }
  return CanImprove(PacesOf(holders), LatestShares(job, holders));
}

std::vector<uint32_t> SharesBySpeed(const JobView& job,
                                    const std::vector<const Replica*>& holders) {
  if (!job.settings().balance_by_speed()) return {};
  return BestShares(PacesOf(holders), LatestShares(job, holders), job.settings().global_batches());
}

std::string DescribeShares(const JobView& job) {
  std::vector<const v1::Member*> holders;
  for (uint32_t i = 0; i < job.plan().holders(); ++i) holders.push_back(&MemberAt(job.record(), i));
  std::ranges::stable_sort(holders, {}, &v1::Member::batch_count);
  if (holders.back()->batch_count() <= holders.front()->batch_count() + 1) return "";
  std::vector<std::string> shares;
  shares.reserve(holders.size());
  for (const v1::Member* holder : holders) {
    shares.push_back(absl::StrCat(holder->batch_count(), " for ", holder->replica()));
  }
  return "; by speed, the batches are " + base::ListOf(shares);
}

}  // namespace lightship::protocol
