#include "tests/simulator/sidecar_host.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {

SidecarHost::SidecarHost(World& world, Network& network, const std::string& address,
                         Machines machine, std::vector<std::string> lighthouses)
    : SessionServer(world, network, address, machine),
      relay_(address, world.now()),
      uplink_(world, network, *this, std::move(lighthouses), *this) {
  world_.After(0ms, this, [this] {
    uplink_.Open();
    Tick();
  });
}

void SidecarHost::OnHello(protocol::SessionId session, const v1::Hello& hello) {
  relay_.OnHello(session, hello, world_.now());
}

void SidecarHost::OnReport(const std::vector<protocol::SessionId>& sessions, v1::Report report) {
  relay_.OnReport(sessions.at(0), std::move(report), world_.now());
}

void SidecarHost::OnClose(protocol::SessionId session, bool rank_gone) {
  relay_.OnClose(session, rank_gone, world_.now());
}

void SidecarHost::OnOpening() {
  relay_.OnStreamOpened("", world_.now());
  Flush();
}

void SidecarHost::OnDelivery(const v1::Delivery& delivery) {
  relay_.OnDelivery(delivery, world_.now());
  Flush();
}

void SidecarHost::OnClosed() {
  if (relay_.sessions() > 0) world_.Reach(Path::kSidecarLostStream);
  relay_.OnStreamClosed("the stream broke", world_.now());
  Flush();
}

void SidecarHost::Tick() {
  world_.After(protocol::Relay::kTick, this, [this] { Tick(); });
  relay_.Tick(world_.now());
  Flush();
}

void SidecarHost::Flush() {
  protocol::UpstreamEffects up = relay_.TakeUpstream();
  const auto is_vote = [](const v1::RankMessage& message) {
    return message.report().vote().yes() && !message.report().heartbeat();
  };
  if (std::ranges::count_if(up.messages, is_vote) > 1) world_.Reach(Path::kVotesRelayedTogether);
  uplink_.Send(std::move(up.messages));
  if (up.hang_up) uplink_.Reconnect(up.redirect, up.silent);

  const protocol::Effects down = relay_.TakeDownstream();
  for (const protocol::Send& send : down.sends) Deliver(send);
  HangUp(down.hangups);
}

}  // namespace lightship::sim
