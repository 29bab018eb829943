#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "lib/net/flow_tuner.h"
#include "lib/net/striped_link.h"

namespace lightship::net {

// The number of flows that a rank has found best on one kind of link. It outlasts its groups, so
// that a new one need not find it out again.
using LearnedFlows = std::shared_ptr<std::atomic<int>>;

// Gives the links that carry most of a group's bytes as many flows as a FlowTuner finds useful. It
// tunes them as one, since they share this rank's own link, where one would gain what another
// loses. For the thread that uses the links.
class LinkSpreader {
 public:
  // A group makes no more than this many connections beyond one for each peer.
  static constexpr int kMaxExtraFlows = 32;

  explicit LinkSpreader(LearnedFlows learned);

  // The link must stay alive for as long as Update is called.
  void Add(StripedLink& link) { links_.push_back(&link); }

  // Call this whenever the links have to be waited for. It mostly does nothing.
  void Update();

 private:
  const LearnedFlows learned_;
  FlowTuner tuner_;
  std::vector<StripedLink*> links_;
  uint64_t bytes_sent_ = 0;  // At the last sample.
  Time next_sample_;
};

}  // namespace lightship::net
