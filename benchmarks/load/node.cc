#include "benchmarks/load/node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/invariant.h"

namespace lightship::load {
namespace {

using protocol::Rank;
using protocol::SessionId;

constexpr Duration kLighthouseTimeout = std::chrono::minutes(10);

// Scatters the ranks' numbers, with no state to keep.
uint64_t Scatter(uint64_t number) { return number * 0x9E3779B97F4A7C15 >> 40; }

void ComputeAndVote(Rank& rank, uint32_t lane, uint64_t incarnation) {
  const uint64_t step = rank.position().step();
  const uint64_t own = Scatter(incarnation + step);
  rank.SetComputeTime(std::chrono::seconds(1) + std::chrono::microseconds(own % 10'000));
  rank.SetCollectiveBytes((step + 1) * 1'000'000'000 + own);
  if (rank.audit_due()) {
    v1::StateHash hash;
    hash.set_hash(Scatter(lane + step));
    rank.SetStateHashes({hash});
  }
  rank.Issue(protocol::Group::kGradients, "allreduce average, 6553600 x fp32");
  rank.Complete(protocol::Group::kGradients, absl::OkStatus(), "");
  v1::Metric loss;
  loss.set_name("loss");
  loss.set_op(v1::Metric::OP_AVERAGE);
  loss.set_value(static_cast<double>(own));
  loss.set_weight(1);
  rank.Vote({loss});
}

}  // namespace

Node::Node(v1::Hello hello, const std::string& host, uint32_t ranks) : relay_(host, Clock::now()) {
  trainers_.reserve(ranks);
  v1::Endpoint& endpoint = *hello.mutable_endpoint();
  while (trainers_.size() < ranks) {
    endpoint.set_address(absl::StrCat(host, ":", 32768 + Scatter(endpoint.incarnation()) % 28000));
    trainers_.push_back(
        {Rank(hello, kLighthouseTimeout, Clock::now()), hello.rank(), endpoint.incarnation()});
    hello.set_rank(hello.rank() + 1);
    endpoint.set_incarnation(endpoint.incarnation() + 1);
  }
  relay_.OnStreamOpened("", Clock::now());
}

void Node::Tick() {
  const Time now = Clock::now();
  for (size_t index = 0; index < trainers_.size(); ++index) {
    Trainer& trainer = trainers_[index];
    if (trainer.session == 0) {
      trainer.session = ++trainer.sessions_used * trainers_.size() + index;
      trainer.rank.OnStreamOpened(now);
    }
    trainer.rank.Tick(now);
    TellRelay(trainer);
  }
  relay_.Tick(now);
  Exchange();
}

void Node::OnResponse(const v1::SessionResponse& response) {
  for (const v1::Delivery& delivery : response.deliveries()) {
    relay_.OnDelivery(delivery, Clock::now());
  }
  Exchange();
}

void Node::SetComputing(bool computing) {
  computing_ = computing;
  for (Trainer& trainer : trainers_) {
    Train(trainer);
    TellRelay(trainer);
  }
}

void Node::Reconnect() {
  relay_.OnStreamClosed("the lighthouse has died", Clock::now());
  Exchange();
  relay_.OnStreamOpened("", Clock::now());
}

void Node::Kill() {
  for (const Trainer& trainer : std::exchange(trainers_, {})) {
    relay_.OnClose(SessionId{trainer.session}, /*rank_gone=*/true, Clock::now());
  }
}

std::vector<v1::RankMessage> Node::TakeMessages() {
  protocol::UpstreamEffects effects = relay_.TakeUpstream();
  INVARIANT(!effects.hang_up);
  return std::move(effects.messages);
}

bool Node::committed_with(size_t replicas) const {
  return std::ranges::all_of(
      trainers_, [&](const Trainer& trainer) { return trainer.committed_with == replicas; });
}

void Node::Exchange() {
  const protocol::Effects effects = relay_.TakeDownstream();
  if (effects.sends.empty() && effects.hangups.empty()) return;
  const Time now = Clock::now();
  const auto trainer_of = [&](SessionId session) -> Trainer& {
    return trainers_[static_cast<uint64_t>(session) % trainers_.size()];
  };
  for (const protocol::Send& send : effects.sends) {
    for (const SessionId session : send.to) trainer_of(session).rank.OnMessage(send.message, now);
  }
  for (const SessionId session : effects.hangups) trainer_of(session).rank.OnHungUp();
  for (Trainer& trainer : trainers_) {
    Train(trainer);
    TellRelay(trainer);
  }
  Exchange();
}

// Runs the trainer's loop until it has to wait.
void Node::Train(Trainer& trainer) const {
  Rank& rank = trainer.rank;
  for (;;) {
    if (rank.phase() == Rank::Phase::kBetween) rank.Begin();
    if (rank.phase() == Rank::Phase::kJoining) {
      const Rank::Start start = rank.PollBegin().value();
      INVARIANT(!rank.stopped());
      if (start == Rank::Start::kPending) return;
      if (start == Rank::Start::kNewEpoch && !rank.contributing()) {
        rank.SetHealBytes(1'000'000'000 + Scatter(trainer.incarnation));
        rank.Healed();
      }
    }
    if (rank.phase() == Rank::Phase::kInRound) {
      if (computing_) return;
      ComputeAndVote(rank, trainer.lane, trainer.incarnation);
    }
    const auto verdict = rank.PollVerdict();
    if (!verdict) return;
    const v1::Plan& plan = rank.quorum().plan();
    if (verdict->value() && !plan.heal_only()) trainer.committed_with = plan.holders();
  }
}

void Node::TellRelay(Trainer& trainer) {
  protocol::RankEffects effects = trainer.rank.TakeEffects();
  const SessionId session{trainer.session};
  for (v1::RankMessage& message : effects.messages) {
    if (message.has_hello()) {
      relay_.OnHello(session, std::move(*message.mutable_hello()), Clock::now());
    } else {
      relay_.OnReport(session, std::move(*message.mutable_report()), Clock::now());
    }
  }
  if (effects.hang_up) {
    relay_.OnClose(session, /*rank_gone=*/true, Clock::now());
    trainer.session = 0;
  } else if (effects.link_test) {
    v1::LinkResult passed;
    passed.set_test(effects.link_test->id());
    trainer.rank.OnLinksTested(std::move(passed));
    TellRelay(trainer);
  }
}

}  // namespace lightship::load
