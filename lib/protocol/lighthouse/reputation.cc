#include "lib/protocol/lighthouse/reputation.h"

#include <algorithm>
#include <utility>

namespace lightship::protocol {
namespace {

// A second of the others' time is made up for by this many seconds without a failure.
constexpr int kPayback = 30;
constexpr Duration kShortestHold = std::chrono::seconds(1);
// Holds double up to these lengths, however little the failures cost.
constexpr Duration kLongestDoubledHold = std::chrono::minutes(1);
constexpr Duration kLongestHoldForLinks = std::chrono::seconds(8);
constexpr int kHoldsBeforeFinalError = 3;

}  // namespace

Duration Doubling(Duration first, int doublings, Duration most) {
  return std::min(first * (1 << std::min(doublings, 16)), most);
}

Duration Reputation::Charge(Failure failure, Duration cost, Duration straggler_timeout, Time now) {
  if (failure != Failure::kLinkTest) cost += std::exchange(uncounted_, {});
  // The limit keeps a replica from paying for an outage during which it happened to fail.
  const Duration payback = kPayback * std::min(cost, 2 * straggler_timeout);
  const Duration owed = std::clamp(paid_off_at_ - now, Duration(), kPayback * straggler_timeout);
  const bool repeat =
      on_probation_ || (now < recent_until_ && owed + payback > kPayback * straggler_timeout / 4);
  paid_off_at_ = now + owed + payback;
  recent_until_ = std::max(paid_off_at_, now + kPayback * straggler_timeout);
  on_probation_ = true;
  if (!repeat) holds_ = 0;
  if (!repeat && failure == Failure::kDrop) return {};

  if (holds_ == 0) first_hold_ = now;
  const Duration most = failure == Failure::kLinkTest ? kLongestHoldForLinks : kLongestDoubledHold;
  const Duration length =
      std::max<Duration>(Doubling(kShortestHold, holds_++, most),
                         std::chrono::ceil<std::chrono::seconds>(repeat ? payback : Duration()));
  held_until_ = std::max(held_until_, now + length);
  return held_until_ - now;
}

void Reputation::OnContributed() {
  on_probation_ = false;
  held_until_ = Time::min();
  was_odd = false;
  final_error = absl::OkStatus();
}

bool Reputation::has_kept_failing(Duration length, Time now) const {
  return holds_ >= kHoldsBeforeFinalError && now - first_hold_ >= length;
}

}  // namespace lightship::protocol
