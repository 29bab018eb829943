#include "lib/protocol/lighthouse/pace.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <queue>
#include <span>
#include <utility>

#include "lib/protocol/common/ledger.h"

namespace lightship::protocol {
namespace {

constexpr size_t kMostPaceSteps = 64;
// The gap between these two keeps a replica near the line from being named again and again.
constexpr double kSlowRatio = 1.5;
constexpr double kRecoveredRatio = 1.25;
// A smaller change of pace is not looked for. It shows once it fills half of the steps kept.
constexpr double kSuddenChange = 1.1;
// Replicas whose steps differ by less than this count as equally fast. A busy machine's scheduler
// makes such differences, and they would dwarf a very short step.
constexpr Duration kLeastNotableLag = std::chrono::milliseconds(5);
// A change of shares costs an epoch, so it must shorten a replica's step by at least this factor.
constexpr double kLeastGain = 1.05;

// Gives each replica a batch, and then each further batch to the one that would finish it first.
std::vector<uint32_t> FastestShares(const std::vector<const Pace*>& paces, uint32_t total) {
  using Offer = std::pair<double, size_t>;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  std::vector<uint32_t> shares(paces.size(), 1);
  const auto offer = [&](size_t i) { offers.emplace((shares[i] + 1) * paces[i]->ratio(), i); };
  for (size_t i = 0; i < paces.size(); ++i) offer(i);
  for (size_t given = paces.size(); given < total; ++given) {
    const size_t first = offers.top().second;
    offers.pop();
    ++shares[first];
    offer(first);
  }
  return shares;
}

}  // namespace

void Pace::Add(Duration batch_time, double ratio) {
  if (steps_.size() == kMostPaceSteps) steps_.erase(steps_.begin());
  steps_.push_back({batch_time, ratio});
  if (!known()) return;
  if (HasChanged()) steps_.erase(steps_.begin(), steps_.end() - kLeastSteps);

  std::vector<double> ratios(steps_.size());
  std::ranges::transform(steps_, ratios.begin(), &Step::ratio);
  std::ranges::sort(ratios);
  // Whatever the jitter's distribution, the number of steps below the true median has a standard
  // deviation of half the root of their count. The range reaches three of those to either side.
  const auto count = static_cast<double>(ratios.size());
  const auto outside = static_cast<size_t>(std::max(count / 2 - 1.5 * std::sqrt(count), 0.0));
  ratio_ = ratios[ratios.size() / 2];
  least_ratio_ = ratios[outside];
  most_ratio_ = ratios[ratios.size() - 1 - outside];
}

// Whether all the latest steps lie well to one side of four fifths of the earlier ones.
bool Pace::HasChanged() const {
  const std::span earlier = std::span(steps_).first(steps_.size() - kLeastSteps);
  const auto range = std::ranges::minmax(std::span(steps_).last(kLeastSteps), {}, &Step::ratio);
  size_t faster = 0;
  size_t slower = 0;
  for (const Step& step : earlier) {
    faster += step.ratio * kSuddenChange < range.min.ratio ? 1 : 0;
    slower += step.ratio > range.max.ratio * kSuddenChange ? 1 : 0;
  }
  return 5 * std::max(faster, slower) >= 4 * earlier.size();
}

bool Pace::Judge(double allowance) {
  const bool slow =
      slow_ ? ratio_ * allowance >= kRecoveredRatio : least_ratio_ * allowance >= kSlowRatio;
  return std::exchange(slow_, slow) != slow;
}

Duration Pace::batch_time() const {
  if (steps_.empty()) return {};
  std::vector<Duration> times;
  for (const Step& step : std::span(steps_).last(std::min(steps_.size(), kLeastSteps))) {
    times.push_back(step.batch_time);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

std::vector<size_t> CompareStep(const std::vector<Timing>& timings) {
  const auto per_batch = [](const Timing& timing) {
    return timing.pace == nullptr || timing.batches == 0 ? Duration()
                                                         : timing.time / timing.batches;
  };
  size_t total = 0;
  std::vector<Duration> times;
  for (const Timing& timing : timings) {
    total += timing.batches;
    if (per_batch(timing) > Duration()) times.push_back(per_batch(timing));
  }
  if (times.empty()) return {};
  // Of two in the middle the faster is typical, so that one of two replicas can be slow.
  const auto typical = times.begin() + (std::ssize(times) - 1) / 2;
  std::ranges::nth_element(times, typical);
  const auto even_share = static_cast<uint32_t>(total / timings.size());
  const Duration least_lag = kLeastNotableLag / std::max(even_share, 1U);

  std::vector<size_t> changed;
  for (size_t i = 0; i < timings.size(); ++i) {
    const Timing& timing = timings[i];
    const Duration time = per_batch(timing);
    if (time <= Duration()) continue;
    const bool notable = std::chrono::abs(time - *typical) >= least_lag;
    timing.pace->Add(time, notable ? InSeconds(time) / InSeconds(*typical) : 1);
    // A step's fixed work, such as the optimizer's, weighs more on each batch of a smaller share.
    // So a replica that has missed out on the remainder of an even split is judged as if it had
    // not.
    const bool missed_out = timing.batches == even_share && total % timings.size() != 0;
    if (timing.pace->Judge(missed_out ? even_share / (even_share + 1.0) : 1)) changed.push_back(i);
  }
  return changed;
}

bool CanImprove(const std::vector<const Pace*>& paces, const std::vector<uint32_t>& shares) {
  double longest = 0;
  double shortest_with_more = std::numeric_limits<double>::infinity();
  for (size_t i = 0; i < paces.size(); ++i) {
    const Pace& pace = *paces[i];
    if (!pace.known()) continue;
    if (shares[i] > 1) longest = std::max(longest, shares[i] * pace.least_ratio());
    shortest_with_more = std::min(shortest_with_more, (shares[i] + 1) * pace.most_ratio());
  }
  return longest > kLeastGain * shortest_with_more;
}

std::vector<uint32_t> BestShares(const std::vector<const Pace*>& paces,
                                 std::vector<uint32_t> present, uint32_t total) {
  const bool whole =
      std::ranges::min(present) > 0 && std::reduce(present.begin(), present.end()) == total;
  if (whole && !CanImprove(paces, present)) return present;
  std::vector<uint32_t> even = EvenShares(total, paces.size());
  if (!CanImprove(paces, even)) return even;
  return FastestShares(paces, total);
}

}  // namespace lightship::protocol
