#include "tests/simulator/lighthouse_host.h"

#include <utility>

#include "lib/protocol/common/formats.h"

namespace lightship::sim {

LighthouseHost::LighthouseHost(const Surroundings& around, const protocol::LighthouseConfig& config,
                               Machines machine)
    : SessionServer(around.world, around.network, config.address, machine),
      around_(around),
      tick_(config.tick),
      core_(config, world_.now()) {
  Tick();
}

void LighthouseHost::Resign() {
  world_.After(0ms, this, [this] {
    core_.Resign(world_.now());
    Flush();
  });
}

std::string LighthouseHost::Drain(const std::string& replica) {
  v1::Selector selector;
  selector.set_replica(replica);
  const v1::DrainResponse response = core_.Drain(selector, world_.now());
  around_.checker.OnDrainRequested(response, sessions_);
  Flush();
  return response.targets().empty() ? "no such replica" : response.targets(0).warning();
}

v1::SetCordonResponse LighthouseHost::SetCordon(const std::string& node, bool cordoned) {
  v1::SetCordonRequest request;
  request.set_node(node);
  request.set_cordoned(cordoned);
  around_.checker.OnCordonRequested(request);
  v1::SetCordonResponse response = core_.SetCordon(request, world_.now()).value();
  Flush();
  return response;
}

void LighthouseHost::OnHello(protocol::SessionId session, const v1::Hello& hello) {
  sessions_[session] = around_.checker.OnHello(hello, core_.term());
  core_.OnHello(session, hello, world_.now());
}

void LighthouseHost::OnReport(const std::vector<protocol::SessionId>& sessions, v1::Report report) {
  for (const protocol::SessionId session : sessions) {
    if (session != protocol::SessionId::kNone)
      around_.checker.OnReport(sessions_.at(session), report);
  }
  core_.OnMergedReport(sessions, std::move(report), world_.now());
}

void LighthouseHost::OnClose(protocol::SessionId session, bool rank_gone) {
  sessions_.erase(session);
  core_.OnClose(session, rank_gone, world_.now());
}

void LighthouseHost::Tick() {
  world_.After(tick_, this, [this] { Tick(); });
  core_.Tick(world_.now());
  if (world_.fingerprint != nullptr) {
    for (const protocol::JobStatus& job : core_.Status()) world_.fingerprint->AddStatus(job);
  }
  Flush();
}

void LighthouseHost::Flush() {
  protocol::Effects effects = core_.TakeEffects();
  for (const protocol::Send& send : effects.sends) Announce(send);
  for (const protocol::SessionId session : effects.hangups) sessions_.erase(session);
  HangUp(effects.hangups);
  for (const protocol::Event& event : effects.events) around_.checker.OnEvent(event);
  for (protocol::StoreRequest& request : effects.store_requests) Request(std::move(request));
  for (const protocol::Event& event : effects.events) Note(event);
  if (core_.resigned()) Kill();
}

void LighthouseHost::Announce(const protocol::Send& send) {
  if (send.message.has_quorum() && send.to.size() > 1) world_.Reach(Path::kQuorumShared);
  for (const protocol::SessionId id : send.to) {
    const auto session = sessions_.find(id);
    if (session == sessions_.end()) {
      return world_.Violate(kWellFormed, name() + " sends on a session that is closed");
    }
    around_.checker.OnAnnounced(session->second, send.message, sessions_);
  }
  Deliver(send);
}

void LighthouseHost::Request(protocol::StoreRequest request) {
  if (request.value && request.key != protocol::kLeaderKey) {
    around_.checker.OnWriteBegun(*request.value, sessions_);
    world_.on_moment(Moment::kRecordWrite, *this);
  }
  auto done = [this, key = request.key](const protocol::StoreReply& reply) {
    core_.OnStoreReply(key, reply, world_.now());
    Flush();
  };
  around_.store.Call(*this, std::move(request), std::move(done));
}

void LighthouseHost::Note(const protocol::Event& event) {
  using Kind = protocol::Event::Kind;
  if (world_.fingerprint != nullptr) world_.fingerprint->AddEvent(event);
  if (!event.text.empty()) world_.Trace(name(), " says: ", event.job.job, " ", event.text);
  if (event.kind == Kind::kCommitted) world_.on_moment(Moment::kCommit, *this);
  if (event.kind == Kind::kCommitted && around_.checker.EndedAsPrepared(event)) {
    world_.on_moment(Moment::kPreparedEnding, *this);
  }
  if (event.kind == Kind::kLeading) world_.on_moment(Moment::kTakeover, *this);
  if (event.kind == Kind::kHeldBack) world_.Reach(Path::kHeldBack);
  if (around_.on_event) around_.on_event(event);
}

}  // namespace lightship::sim
