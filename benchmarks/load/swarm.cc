#include "benchmarks/load/swarm.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/src/config.h"
#include "lib/base/invariant.h"

namespace lightship::load {

using protocol::Rank;

Swarm::Swarm(const net::Address& lighthouse, size_t replicas, size_t ranks_per_replica,
             size_t losses)
    : ranks_per_replica_(ranks_per_replica),
      streams_(lighthouse, replicas, std::bind_front(&Swarm::OnResponse, this)),
      replicas_(replicas) {
  client::Config config = client::Resolve({.replica = "any",
                                           .rank = 0,
                                           .ranks_per_replica = static_cast<int>(ranks_per_replica),
                                           .min_replicas = static_cast<int>(replicas - losses)})
                              .value();
  v1::Hello& hello = config.identity;
  for (size_t replica = 0; replica < replicas; ++replica) {
    for (size_t rank = 0; rank < ranks_per_replica; ++rank) {
      hello.set_replica(absl::StrCat("replica-", replica));
      hello.set_rank(rank);
      hello.mutable_endpoint()->set_incarnation(1 + replica * ranks_per_replica + rank);
      hello.mutable_endpoint()->set_address(absl::StrCat("127.0.0.1:", 40000 + rank));
      replicas_[replica].push_back({Rank(hello, config.lighthouse_timeout, Clock::now())});
    }
  }
  RunUntil([&] { return settled_ == replicas * ranks_per_replica; });
}

void Swarm::RunRound() {
  const Rank& first = replicas_.front().front().rank;
  const uint64_t step = first.position().step();
  RunUntil([&] { return first.position().step() > step; });
}

void Swarm::LoseReplica() {
  replicas_.pop_back();
  streams_.Cut(replicas_.size());
  settled_ = 0;
  RunUntil([&] { return settled_ == replicas_.size() * ranks_per_replica_; });
}

void Swarm::RunUntil(const std::function<bool()>& done) {
  const Time deadline = Clock::now() + std::chrono::minutes(2);
  while (!done()) {
    INVARIANT(Clock::now() < deadline);
    if (Clock::now() >= next_tick_) Tick();
    streams_.RunOne(next_tick_);
  }
}

void Swarm::Tick() {
  for (size_t replica = 0; replica < replicas_.size(); ++replica) {
    const Time now = Clock::now();
    for (size_t rank = 0; rank < ranks_per_replica_; ++rank) {
      SimulatedRank& simulated = replicas_[replica][rank];
      if (simulated.channel == 0) {
        simulated.channel = ++simulated.channels_used * ranks_per_replica_ + rank;
        simulated.rank.OnStreamOpened(now);
      }
      simulated.rank.Tick(now);
    }
    Flush(replica);
  }
  next_tick_ = Clock::now() + replicas_.front().front().rank.tick_interval();
}

void Swarm::OnResponse(size_t replica, const v1::SessionResponse& response) {
  const Time now = Clock::now();
  for (const v1::Delivery& delivery : response.deliveries()) {
    for (const uint64_t channel : delivery.channels()) {
      SimulatedRank& simulated = replicas_[replica][channel % ranks_per_replica_];
      if (simulated.channel != channel) continue;
      if (delivery.has_message()) simulated.rank.OnMessage(delivery.message(), now);
      if (delivery.has_hangup()) simulated.rank.OnHungUp();
      Advance(simulated);
    }
  }
  Flush(replica);
}

// Runs the trainer's loop until it has to wait.
void Swarm::Advance(SimulatedRank& simulated) {
  Rank& rank = simulated.rank;
  for (;;) {
    if (rank.phase() == Rank::Phase::kBetween) rank.Begin();
    if (rank.phase() == Rank::Phase::kJoining) {
      const Rank::Start start = rank.PollBegin().value();
      INVARIANT(!rank.stopped());
      if (start == Rank::Start::kPending) return;
      if (start == Rank::Start::kNewEpoch && !rank.contributing()) rank.Healed();
      rank.Vote({});
    }
    const auto verdict = rank.PollVerdict();
    if (!verdict) return;
    const v1::Plan& plan = rank.quorum().plan();
    if (!verdict->value() || plan.heal_only()) continue;
    const uint64_t before = std::exchange(simulated.committed_with, plan.holders());
    if (before != plan.holders() && plan.holders() == replicas_.size()) ++settled_;
    if (before != plan.holders() && before == replicas_.size()) --settled_;
  }
}

void Swarm::Flush(size_t replica) {
  for (SimulatedRank& simulated : replicas_[replica]) {
    protocol::RankEffects effects = simulated.rank.TakeEffects();
    if (effects.hang_up) effects.messages.emplace_back().mutable_hangup();
    for (v1::RankMessage& message : effects.messages) {
      message.set_channel(simulated.channel);
      streams_.Add(replica) = std::move(message);
    }
    if (effects.hang_up) simulated.channel = 0;
  }
  streams_.Flush(replica);
}

}  // namespace lightship::load
