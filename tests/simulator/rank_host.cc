#include "tests/simulator/rank_host.h"

#include <algorithm>
#include <utility>

#include "lib/protocol/common/capabilities.h"

namespace lightship::sim {

RankHost::RankHost(World& world, Network& network, const v1::Hello& identity,
                   Duration lighthouse_timeout, const Placement& placement)
    : Process(identity.endpoint().address(), placement.machine),
      world_(world),
      rank_(identity, lighthouse_timeout, world.now()),
      network_(network),
      uplink_(world, network, *this, placement.addresses, *this),
      released_(std::ranges::count(identity.capabilities().offers(), protocol::kChunksCapability) ==
                0) {}

void RankHost::OnOpening() {
  rank_.OnStreamOpened(world_.now());
  Flush();
}

void RankHost::OnDelivery(const v1::Delivery& delivery) {
  if (delivery.has_hangup()) {
    rank_.OnHungUp();
    return Flush();
  }
  const v1::LighthouseMessage& message = delivery.message();
  rank_.OnMessage(message, world_.now());
  if (message.has_welcome()) stream_term_ = message.welcome().term();
  if (birth_ == 0 && rank_.admitted()) birth_ = message.welcome().birth();
  if (message.verdict().ending().kind() == v1::Ending::KIND_UNKNOWN) {
    unknown_epoch_ = message.verdict().epoch();
  }
  if (message.verdict().ending().kind() == v1::Ending::KIND_FORGOTTEN) {
    forgotten_ = true;
    world_.Reach(Path::kEpochForgotten);
  }
  Flush();
  if (!message.has_pulse()) OnNews();
}

void RankHost::OnClosed() { rank_.OnStreamClosed("the stream broke", world_.now()); }

void RankHost::Tick() {
  world_.After(rank_.tick_interval(), this, [this] { Tick(); });
  rank_.Tick(world_.now());
  Flush();
  if (rank_.stopped()) OnNews();
}

void RankHost::Flush() {
  protocol::RankEffects effects = rank_.TakeEffects();
  for (v1::RankMessage& message : effects.messages) {
    if (!message.has_report()) continue;
    v1::Report& report = *message.mutable_report();
    if (released_) {
      report.clear_commits();
      report.clear_ended_cleanly();
      report.clear_metrics();
    }
    OnSent(report, stream_term_);
  }
  uplink_.Send(std::move(effects.messages));
  if (effects.hang_up) uplink_.Reconnect(effects.redirect, effects.silent);
  if (rank_.stopped()) uplink_.Stop();
  if (!effects.cancel_lane.ok()) OnCancelLane(effects.cancel_lane);
  if (!effects.cancel_replica.ok()) OnCancelReplica(effects.cancel_replica);
  if (effects.link_test) OnLinkTest(*effects.link_test);
}

void RankHost::Disconnect(bool silently) {
  MarkDead();
  network_.Abandon(*this, silently);
}

}  // namespace lightship::sim
