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

// In windows. A try of too few costs up to half the rate for two or three of them.
constexpr int kFirstRest = 16;
constexpr int kLongestRest = 1024;

}  // namespace

FlowTuner::FlowTuner(int flows)
    : most_(flows), flows_(flows), settled_(flows), next_rest_(kFirstRest) {
  INVARIANT(flows >= 1);
  if (flows > 1) Rest();
}

void FlowTuner::SetMost(int most) {
  INVARIANT(most >= 1);
  most_ = most;
  if (std::max(flows_, settled_) <= most) return;
  settled_ = std::min(settled_, most);
  Use(settled_);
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
  if (window_.bytes < kWindowBytes ||
      window_.busy < std::max(kWindowTime, kWindowRoundTrips * sample.round_trip)) {
    return;
  }
  const Sample window = std::exchange(window_, {});
  if (std::exchange(stage_, Stage::kMeasuring) == Stage::kWarming) return;
  OnRate(static_cast<double>(window.bytes) / std::chrono::duration<double>(window.busy).count());
}

void FlowTuner::OnRate(double rate) {
  if (flows_ == settled_) {
    settled_rate_ = rate;
    if (rest_ > 0) {
      --rest_;
    } else if (!Try()) {
      try_more_ = !try_more_;
      Try();
    }
    return;
  }
  if (try_more_ ? rate >= kGainToGrow * settled_rate_ : settled_rate_ < kGainToStay * rate) {
    settled_ = flows_;
    settled_rate_ = rate;
    next_rest_ = kFirstRest;
    if (Try()) return;
  } else {
    Use(settled_);
  }
  try_more_ = !try_more_;
  Rest();
}

bool FlowTuner::Try() {
  const int flows = try_more_ ? std::min(2 * settled_, most_) : (settled_ + 1) / 2;
  if (flows == settled_) return false;
  Use(flows);
  return true;
}

void FlowTuner::Rest() {
  rest_ = std::exchange(next_rest_, std::min(2 * next_rest_, kLongestRest));
}

void FlowTuner::Use(int flows) {
  flows_ = flows;
  stage_ = Stage::kChanged;
  window_ = {};
}

}  // namespace lightship::net
