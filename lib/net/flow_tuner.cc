#include "lib/net/flow_tuner.h"

#include <algorithm>
#include <utility>

#include "lib/base/invariant.h"

namespace lightship::net {
namespace {

// A rate is measured over a window with at least this much of each. The kernel counts busy time in
// ticks of up to 10 ms, and TCP takes some round trips to find its rate.
constexpr uint64_t kWindowBytes = 1 << 20;
constexpr Duration kWindowTime = std::chrono::milliseconds(100);
constexpr int kWindowRoundTrips = 8;

// More connections are taken on for the first gain, and kept for the second. The gap between the
// two keeps noise from swinging the number to and fro.
constexpr double kGainToGrow = 1.25;
constexpr double kGainToStay = 1.1;

// How much of a rate still counts as recent, one window later.
constexpr double kFading = 0.95;

// All in windows. A try of more costs next to nothing. One of fewer may halve the rate, also for
// the other ranks of a ring.
constexpr int kWindowsPerTry = 2;
constexpr int kFirstWaitForMore = 8;
constexpr int kFirstWaitForFewer = 256;
constexpr int kLongestWait = 4096;

}  // namespace

void FlowTuner::Sample::AddBeside(const Sample& other) {
  bytes += other.bytes;
  busy = std::max(busy, other.busy);
  round_trip = std::max(round_trip, other.round_trip);
  queued += other.queued;
}

void FlowTuner::Wait::Lengthen() {
  left = std::exchange(length, std::min(2 * length, kLongestWait));
}

FlowTuner::FlowTuner(int flows) : most_(flows), flows_(flows), settled_(flows) {
  INVARIANT(flows >= 1);
  Settle(0);
  if (flows > 1) until_more_.Lengthen();
}

void FlowTuner::SetMost(int most) {
  INVARIANT(most >= 1);
  most_ = most;
  if (std::max(flows_, settled_) <= most) return;
  Use(std::min(settled_, most));
  if (flows_ < settled_) Settle(0);
}

void FlowTuner::Observe(const Sample& sample) {
  if (stage_ <= Stage::kDraining) {
    backlog_ =
        stage_ == Stage::kChanged ? sample.queued : backlog_ - std::min(backlog_, sample.bytes);
    stage_ = backlog_ > 0 ? Stage::kDraining : Stage::kWarming;
    return;
  }
  window_.bytes += sample.bytes;
  window_.busy += sample.busy;
  window_.round_trip = std::max(window_.round_trip, sample.round_trip);
  if (window_.bytes < kWindowBytes ||
      window_.busy < std::max(kWindowTime, kWindowRoundTrips * window_.round_trip)) {
    return;
  }
  const Sample window = std::exchange(window_, {});
  if (std::exchange(stage_, Stage::kMeasuring) == Stage::kWarming) return;
  const double rate =
      static_cast<double>(window.bytes) / std::chrono::duration<double>(window.busy).count();
  flows_ == settled_ ? OnUsualRate(rate) : OnTriedRate(rate);
}

void FlowTuner::OnUsualRate(double rate) {
  peak_rate_ = std::max(peak_rate_, std::min(rate, last_rate_));
  recent_rate_ = std::max(rate, kFading * recent_rate_);
  last_rate_ = rate;
  if (settled_ > 1 && --until_fewer_.left < 0) {
    Use((settled_ + 1) / 2);
  } else if (settled_ < most_ && --until_more_.left < 0) {
    TryMore();
  }
}

void FlowTuner::OnTriedRate(double rate) {
  const bool more = flows_ > settled_;
  if (more ? rate >= kGainToGrow * recent_rate_ : peak_rate_ < kGainToStay * rate) {
    Settle(rate);
    if (more) return TryMore();
    until_more_.Lengthen();
  } else if (--chances_ == 0) {
    (more ? until_more_ : until_fewer_).Lengthen();
    Use(settled_);
  }
}

void FlowTuner::Settle(double rate) {
  settled_ = flows_;
  last_rate_ = recent_rate_ = rate;
  peak_rate_ = 0;
  until_more_ = {.length = kFirstWaitForMore};
  until_fewer_ = {.length = kFirstWaitForFewer};
  until_fewer_.Lengthen();
}

void FlowTuner::TryMore() {
  if (settled_ < most_) Use(std::min(2 * settled_, most_));
}

void FlowTuner::Use(int flows) {
  flows_ = flows;
  chances_ = kWindowsPerTry;
  stage_ = Stage::kChanged;
  window_ = {};
}

}  // namespace lightship::net
