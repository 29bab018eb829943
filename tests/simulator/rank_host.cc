#include "tests/simulator/rank_host.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {

RankHost::RankHost(World& world, Network& network, const v1::Hello& identity,
                   Duration lighthouse_timeout, Machines machine)
    : Client(identity.endpoint().address(), machine),
      world_(world),
      rank_(identity, lighthouse_timeout, world.now()),
      network_(network) {}

void RankHost::BreakStream(bool rank_gone) {
  if (stream_ != nullptr) network_.Break(*stream_, rank_gone);
}

void RankHost::OnMessage(const v1::LighthouseMessage& message) {
  rank_.OnMessage(message, world_.now());
  if (message.has_welcome()) stream_term_ = message.welcome().term();
  if (birth_ == 0 && rank_.admitted()) birth_ = message.welcome().birth();
  if (message.verdict().ending().kind() == v1::Ending::KIND_FORGOTTEN) {
    forgotten_ = true;
    world_.Reach(Path::kEpochForgotten);
  }
  Flush();
  if (!message.has_pulse()) OnNews();
}

void RankHost::OnStreamClosed() {
  rank_.OnStreamClosed("the stream broke", world_.now());
  Reconnect();
}

void RankHost::Connect() {
  const std::vector<Server*>& servers = network_.servers();
  if (rank_.stopped()) return;
  if (servers.empty()) return Reconnect();
  const auto named = std::ranges::find(servers, std::exchange(redirect_, ""), &Server::name);
  stream_ = &network_.Open(*this, named != servers.end() ? **named : *world_.random.Pick(servers));
  rank_.OnStreamOpened(world_.now());
  Flush();
}

void RankHost::Reconnect() {
  stream_ = nullptr;
  world_.After(world_.random.Between(10ms, 300ms), this, [this] { Connect(); });
}

void RankHost::Tick() {
  world_.After(rank_.tick_interval(), this, [this] { Tick(); });
  rank_.Tick(world_.now());
  Flush();
  if (rank_.stopped()) OnNews();
}

void RankHost::Flush() {
  protocol::RankEffects effects = rank_.TakeEffects();
  for (v1::RankMessage& message : effects.messages) {
    if (message.has_report()) OnSent(message.report(), stream_term_);
    network_.Send(*stream_, std::move(message));
  }
  if (effects.hang_up) {
    world_.Trace(name(), " hangs up");
    network_.CloseAtClient(*stream_);
    redirect_ = effects.redirect;
    Reconnect();
  }
  if (!effects.cancel_lane.ok()) OnCancelLane(effects.cancel_lane);
  if (!effects.cancel_replica.ok()) OnCancelReplica(effects.cancel_replica);
}

void RankHost::Disconnect(bool silently) {
  MarkDead();
  stream_ = nullptr;
  network_.Abandon(*this, silently);
}

}  // namespace lightship::sim
