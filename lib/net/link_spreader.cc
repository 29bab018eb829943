#include "lib/net/link_spreader.h"

#include <algorithm>
#include <utility>

#include "lib/base/log.h"

namespace lightship::net {
namespace {

// A sample takes two system calls for each flow, so this much of each lies between two.
constexpr uint64_t kSampleBytes = 128 << 10;
constexpr Duration kSampleInterval = std::chrono::milliseconds(10);

// A link is worth spreading if it has carried at least this part of what the busiest one has.
constexpr uint64_t kBusyFraction = 8;

}  // namespace

LinkSpreader::LinkSpreader(LearnedFlows learned)
    : learned_(std::move(learned)), tuner_(*learned_) {}

void LinkSpreader::Update() {
  uint64_t total = 0;
  uint64_t most = 0;
  int spare = kMaxExtraFlows;
  for (const StripedLink* link : links_) {
    total += link->bytes_sent();
    most = std::max(most, link->bytes_sent());
    spare -= link->flows_held() - 1;
  }
  if (total - bytes_sent_ < kSampleBytes || Clock::now() < next_sample_) return;
  bytes_sent_ = total;
  next_sample_ = Clock::now() + kSampleInterval;

  const auto busy = [&](const StripedLink* link) {
    return link->bytes_sent() >= most / kBusyFraction;
  };
  const auto busy_links = static_cast<int>(std::ranges::count_if(links_, busy));
  tuner_.SetMost(std::min(kMaxFlows, 1 + kMaxExtraFlows / busy_links));
  FlowTuner::Sample sum;
  bool as_tuned = true;
  for (StripedLink* link : links_) {
    const FlowTuner::Sample sample = link->Measure();
    if (!busy(link)) continue;
    sum.AddBeside(sample);
    const int held = link->flows_held();
    as_tuned = link->Spread(std::min(tuner_.flows(), held + spare)) && as_tuned;
    spare -= link->flows_held() - held;
  }
  if (!as_tuned) return;
  const int settled = tuner_.settled();
  tuner_.Observe(sum);
  if (tuner_.settled() == settled) return;
  *learned_ = tuner_.settled();
  base::Log(base::LogLevel::kDebug, "a group now sends over ", tuner_.settled(),
            " connections to each busy peer");
}

}  // namespace lightship::net
