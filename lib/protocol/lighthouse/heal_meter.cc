#include "lib/protocol/lighthouse/heal_meter.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// Rates cover one to two strides, and a stride is a quarter of the heal so far, within these
// bounds. So a long heal has steady figures although its bytes come in bursts, and state that was
// found equal at the start soon ceases to shorten the time left.
constexpr Duration kShortestStride = std::chrono::seconds(1);
constexpr Duration kLongestStride = std::chrono::seconds(60);
// Ranks report about this often, so a shorter time gives no rate.
constexpr Duration kLeastTimeForRate = std::chrono::milliseconds(250);
constexpr double kMostSecondsLeft = 365 * 24 * 3600;
constexpr size_t kMostDonorsRemembered = size_t{2} * kMaxDonors;

}  // namespace

HealMeter::HealMeter(const std::vector<uint64_t>& received, bool timed) : timed_(timed) {
  for (const uint64_t bytes : received) {
    lanes_.push_back({.received = bytes});
    bytes_before_ += bytes;
  }
  latest_.received = bytes_before_;
}

void HealMeter::OnEpoch(bool rolling, bool chunks, const std::vector<std::string>& donors) {
  rolling_ = rolling;
  has_rolled_ = has_rolled_ || rolling;
  lacking_ = lanes_.size();
  for (Lane& lane : lanes_) lane.has_state = false;
  for (std::string& earlier : std::exchange(donors_, donors)) {
    if (chunks && donors_.size() < kMostDonorsRemembered &&
        std::ranges::count(donors_, earlier) == 0) {
      donors_.push_back(std::move(earlier));
    }
  }
}

void HealMeter::OnReport(uint32_t rank, uint64_t received, const v1::HealProgress& progress,
                         bool has_state, Time announced, Time now) {
  if (!began_) {
    began_ = announced;
    older_ = newer_ = {announced, latest_.received, latest_.done};
    window_moved_ = announced;
  }
  MoveWindow(now - *began_, now);
  Lane& lane = lanes_[rank];
  const Lane before = lane;
  lane.received = received;
  if (progress.total() > 0) {
    lane.total = progress.total();
    // The heal that follows a rolling one counts from 0 again, mostly by comparing what is there.
    if (rolling_) lane.rolled = progress.done();
    lane.done = std::min(std::max(progress.done(), lane.rolled), lane.total);
  }
  if (lacking_ > 0) latest_.at = now;
  if (has_state && !rolling_ && !std::exchange(lane.has_state, true)) --lacking_;
  if (lane.has_state) lane.done = lane.total;
  latest_.received += lane.received - before.received;
  latest_.done += lane.done - before.done;

  // A new leader's first sight of a rank says nothing of when its bytes came.
  const bool first_sight = !timed_ && before.received == 0;
  if (first_sight || latest_.done < older_.done) older_ = newer_ = latest_;
}

// Ranks often report together, so the reading that is kept is the one before the first of them.
void HealMeter::MoveWindow(Duration age, Time now) {
  if (now - window_moved_ < std::clamp(age / 4, kShortestStride, kLongestStride)) return;
  older_ = std::exchange(newer_, latest_);
  window_moved_ = now;
}

HealStatus HealMeter::Describe() const {
  HealStatus heal{.bytes = std::max(latest_.received, bytes_before_) - bytes_before_};
  if (std::ranges::all_of(lanes_, [](const Lane& lane) { return lane.total > 0; })) {
    for (const Lane& lane : lanes_) heal.total += lane.total;
    heal.done = std::min(latest_.done, heal.total);
  }
  if (timed_ && began_) heal.elapsed = std::max(latest_.at - *began_, Duration());
  if (latest_.at - older_.at < kLeastTimeForRate) return heal;

  const double seconds = InSeconds(latest_.at - older_.at);
  if (latest_.received > older_.received) {
    heal.bytes_per_second = static_cast<double>(latest_.received - older_.received) / seconds;
  }
  if (heal.done > older_.done && heal.done < heal.total) {
    const double left = seconds * static_cast<double>(heal.total - heal.done) /
                        static_cast<double>(heal.done - older_.done);
    heal.left = std::chrono::round<Duration>(
        std::chrono::duration<double>(std::min(left, kMostSecondsLeft)));
  }
  return heal;
}

}  // namespace lightship::protocol
