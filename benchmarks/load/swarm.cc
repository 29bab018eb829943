#include "benchmarks/load/swarm.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/config.h"
#include "lib/base/invariant.h"
#include "lib/protocol/common/capabilities.h"

namespace lightship::load {
namespace {

// One thread does the work of every node, so it needs longer than the defaults allow.
constexpr absl::Duration kTimeout = absl::Minutes(2);
constexpr Duration kTickInterval = std::chrono::milliseconds(250);

}  // namespace

Swarm::Swarm(const net::Address& lighthouse, const Shape& shape)
    : nodes_per_replica_(shape.ranks_per_replica / shape.ranks_per_node) {
  Connect(lighthouse, shape.replicas * nodes_per_replica_);
  Options options = {.replica = "any",
                     .rank = 0,
                     .ranks_per_replica = static_cast<int>(shape.ranks_per_replica),
                     .min_replicas = static_cast<int>(shape.replicas - shape.losses)};
  options.heartbeat_timeout = options.straggler_timeout = kTimeout;
  v1::Hello hello = client::Resolve(options).value().identity;
  for (const char* capability :
       {protocol::kLinkTestCapability, protocol::kChunksCapability, protocol::kStripesCapability,
        protocol::kQuickChangeCapability, protocol::kSharedQuorumCapability}) {
    hello.mutable_capabilities()->add_offers(capability);
  }
  hello.set_may_relocate(false);
  for (size_t node = 0; node < shape.replicas * nodes_per_replica_; ++node) {
    hello.set_replica(absl::StrCat("pretraining-replica-", node / nodes_per_replica_));
    hello.set_rank(node % nodes_per_replica_ * shape.ranks_per_node);
    hello.mutable_endpoint()->set_incarnation(1 + node * shape.ranks_per_node);
    // Nothing connects to these addresses. They only have to be as long as real ones.
    nodes_.emplace_back(hello, absl::StrCat("10.128.", node / 250, ".", node % 250),
                        shape.ranks_per_node);
  }
  next_tick_ = Clock::now();
  RunUntilAllCommit();
}

void Swarm::RunRound() {
  const uint64_t step = nodes_.front().step();
  RunUntil([&] { return nodes_.front().step() > step; });
}

void Swarm::LoseReplica() {
  for (size_t left = nodes_per_replica_; left > 0; --left) {
    nodes_.back().Kill();
    Flush(nodes_.size() - 1);
    streams_->Abandon(nodes_.size() - 1);
    nodes_.pop_back();
  }
  RunUntilAllCommit();
}

void Swarm::Compute(Duration length) {
  const Time end = Clock::now() + length;
  for (Node& node : nodes_) node.SetComputing(true);
  RunUntil([&] { return Clock::now() >= end; });
  for (size_t node = 0; node < nodes_.size(); ++node) {
    nodes_[node].SetComputing(false);
    Flush(node);
  }
}

void Swarm::FailOver(const net::Address& successor) {
  const uint64_t epoch = nodes_.front().epoch();
  const uint64_t step = std::ranges::max_element(nodes_, {}, &Node::step)->step();
  Connect(successor, nodes_.size());
  for (Node& node : nodes_) node.Reconnect();
  RunUntilAllCommit(step + 1);
  INVARIANT(nodes_.front().epoch() == epoch);
}

void Swarm::Connect(const net::Address& lighthouse, size_t nodes) {
  streams_.reset();  // There may not be descriptors enough for the old and the new together.
  streams_ = std::make_unique<Streams>(lighthouse, nodes,
                                       [this](size_t node, const v1::SessionResponse& response) {
                                         if (node >= nodes_.size()) return;
                                         nodes_[node].OnResponse(response);
                                         Flush(node);
                                       });
}

void Swarm::RunUntilAllCommit(uint64_t least_step) {
  const size_t replicas = nodes_.size() / nodes_per_replica_;
  size_t settled = 0;
  RunUntil([&] {
    while (settled < nodes_.size() && nodes_[settled].committed_with(replicas) &&
           nodes_[settled].step() >= least_step) {
      ++settled;
    }
    return settled == nodes_.size();
  });
}

void Swarm::RunUntil(const std::function<bool()>& done) {
  const Time deadline = Clock::now() + std::chrono::minutes(5);
  while (!done()) {
    INVARIANT(Clock::now() < deadline);
    if (Clock::now() >= next_tick_) {
      for (size_t node = 0; node < nodes_.size(); ++node) {
        nodes_[node].Tick();
        Flush(node);
      }
      next_tick_ = Clock::now() + kTickInterval;
    }
    streams_->RunOne(next_tick_);
  }
}

void Swarm::Flush(size_t node) {
  for (v1::RankMessage& message : nodes_[node].TakeMessages()) {
    streams_->Add(node) = std::move(message);
  }
  streams_->Flush(node);
}

}  // namespace lightship::load
