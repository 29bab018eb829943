#include "tests/simulator/lighthouse_host.h"

#include <memory>
#include <utility>

#include "lib/protocol/common/formats.h"

namespace lightship::sim {

LighthouseHost::LighthouseHost(const Surroundings& around, const protocol::LighthouseConfig& config,
                               Machines machine)
    : Server(config.address, machine),
      around_(around),
      world_(around.world),
      tick_(config.tick),
      core_(config, world_.now()) {
  world_.Trace(name(), " starts");
  around_.network.Listen(*this);
  Tick();
}

void LighthouseHost::Kill(bool silently) {
  if (!alive()) return;
  world_.Trace(name(), " is gone");
  MarkDead();
  around_.network.Abandon(*this, silently);
}

void LighthouseHost::Resign() {
  world_.After(0ms, this, [this] {
    core_.Resign(world_.now());
    Flush();
  });
}

void LighthouseHost::OnMessage(protocol::SessionId id, v1::RankMessage message) {
  if (message.has_hello()) {
    sessions_[id].hello = message.hello();
    core_.OnHello(id, message.hello(), world_.now());
  } else if (const auto session = sessions_.find(id); session != sessions_.end()) {
    around_.checker.OnReport(session->second, message.report());
    core_.OnReport(id, std::move(*message.mutable_report()), world_.now());
  }
  Flush();
}

void LighthouseHost::OnStreamClosed(protocol::SessionId id, bool rank_gone) {
  world_.Trace(name(), " sees the stream of ", around_.network.Find(id).client->name(), " close");
  sessions_.erase(id);
  core_.OnClose(id, rank_gone, world_.now());
  Flush();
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
  for (protocol::Send& send : effects.sends) Announce(std::move(send));
  for (const protocol::SessionId id : effects.hangups) {
    sessions_.erase(id);
    around_.network.CloseAtServer(around_.network.Find(id));
  }
  for (protocol::StoreRequest& request : effects.store_requests) Request(std::move(request));
  for (const protocol::Event& event : effects.events) Note(event);
  if (core_.resigned()) Kill();
}

void LighthouseHost::Announce(protocol::Send send) {
  const auto message = std::make_shared<const v1::LighthouseMessage>(std::move(send.message));
  for (const protocol::SessionId id : send.to) {
    const auto session = sessions_.find(id);
    if (session == sessions_.end()) {
      return world_.Violate(kWellFormed, name() + " sends on a session that is closed");
    }
    around_.checker.OnAnnounced(session->second, *message);
    around_.network.Send(around_.network.Find(id), message);
  }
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
  if (event.kind == Kind::kLeading) world_.on_moment(Moment::kTakeover, *this);
  if (event.kind == Kind::kHeldBack) world_.Reach(Path::kHeldBack);
  if (around_.on_event) around_.on_event(event);
}

}  // namespace lightship::sim
