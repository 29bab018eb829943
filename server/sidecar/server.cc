#include "server/sidecar/server.h"

#include <algorithm>
#include <utility>

#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/uplink.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/relay/relay.h"
#include "server/rpc/frontend.h"

namespace lightship::server {
namespace {

using protocol::Relay;
using protocol::SessionId;

// All jobs share the stream to the lighthouse, so no local client may fill it.
constexpr size_t kBytesPerSecondFromOneClient = 16 << 20;

net::TlsFiles UpstreamTls(const SidecarOptions& options) {
  if (options.lighthouse_ca.empty()) return {};
  return {options.lighthouse_ca, options.tls.cert, options.tls.key};
}

}  // namespace

// The relay is fed from two threads, the frontend's and the uplink's. Messages for the lighthouse
// are sent under the mutex, so that none meant for one stream can end up on the next.
class SidecarServer::Impl final : private Frontend::Driver, private net::Uplink::Listener {
 public:
  Impl(const SidecarOptions& options, std::vector<net::Address> lighthouses,
       std::unique_ptr<server::Listener> listener)
      : exposed_(listener->exposed() && options.tls.ca.empty() && !options.insecure),
        relay_(options.node, Clock::now()),
        frontend_(std::move(listener), options.limits, Relay::kTick, *this,
                  kBytesPerSecondFromOneClient),
        uplink_({std::move(lighthouses), Relay::kTick, protocol::kMaxMessageBytes,
                 UpstreamTls(options)},
                *this) {}

  ~Impl() override {
    // Stop the uplink first. Otherwise closing the ranks' streams would tell the lighthouse that
    // they have died.
    uplink_.Stop();
    if (running_) frontend_.Stop(absl::UnavailableError("the sidecar is shutting down"));
  }

  absl::Status Start(const net::TlsFiles& tls) {
    RETURN_IF_ERROR(frontend_.Open({}, tls));
    frontend_.Run(/*accept=*/true);
    running_ = true;
    uplink_.Start();
    return absl::OkStatus();
  }

  const Frontend& frontend() const { return frontend_; }
  const SidecarCounters& counters() const { return counters_; }

  bool StillNeeded(Time stopping_since) const {
    const base::MutexLock lock(mutex_);
    const bool may_ask = Clock::now() - stopping_since < protocol::kTimeToAskForDrain;
    return relay_.draining() || (may_ask && relay_.sessions() > 0);
  }

 private:
  // Calls `input` with the relay locked, then sends what the relay has for the lighthouse.
  template <typename Input>
  void Feed(Input input) {
    const base::MutexLock lock(mutex_);
    input(relay_, Clock::now());
    protocol::UpstreamEffects effects = relay_.TakeUpstream();
    counters_.ranks = relay_.sessions();
    if (!effects.messages.empty()) ++counters_.batches;
    if (!effects.messages.empty()) uplink_.Send(std::move(effects.messages));
    if (effects.hang_up) uplink_.Reconnect(effects.redirect, effects.silent);
    for (const std::string& notice : effects.notices) base::Log(base::LogLevel::kInfo, notice);
  }

  void OnHello(SessionId session, const v1::Hello& hello, Time) override {
    v1::Hello marked = hello;
    if (exposed_) marked.set_exposed(true);
    Feed([&](Relay& relay, Time now) { relay.OnHello(session, std::move(marked), now); });
  }

  void OnReport(std::span<const SessionId> sessions, v1::Report report, Time) override {
    ++counters_.reports;
    Feed([&](Relay& relay, Time now) { relay.OnReport(sessions[0], std::move(report), now); });
  }

  void OnClose(SessionId session, bool rank_gone, Time) override {
    if (rank_gone) ++counters_.departures;
    Feed([&](Relay& relay, Time now) { relay.OnClose(session, rank_gone, now); });
  }

  void OnTick(Time) override {
    Feed([&](Relay& relay, Time now) { relay.Tick(now); });
  }

  void OnTurn(SessionTable& sessions) override {
    protocol::Effects effects;
    {
      const base::MutexLock lock(mutex_);
      effects = relay_.TakeDownstream();
    }
    for (protocol::Send& send : effects.sends) sessions.Deliver(std::move(send));
    sessions.HangUp(effects.hangups);
  }

  void OnOpening() override {
    const std::string local_host = uplink_.local_host();
    Feed([&](Relay& relay, Time now) { relay.OnStreamOpened(local_host, now); });
    WakeLoop();
  }

  void OnResponse(const v1::SessionResponse& response) override {
    counters_.connected = true;
    Feed([&](Relay& relay, Time now) {
      for (const v1::Delivery& delivery : response.deliveries()) relay.OnDelivery(delivery, now);
    });
    WakeLoop();
  }

  void OnClosed(const absl::Status& why) override {
    if (counters_.connected.exchange(false)) ++counters_.disconnects;
    Feed([&](Relay& relay, Time now) { relay.OnStreamClosed(std::string(why.message()), now); });
    WakeLoop();
  }

  // The frontend's tick already drives the relay.
  void OnTick() override {}

  void WakeLoop() {
    frontend_.loop().Post([] {});
  }

  const bool exposed_;
  bool running_ = false;
  SidecarCounters counters_;
  mutable base::Mutex mutex_;
  Relay relay_ ABSL_GUARDED_BY(mutex_);
  Frontend frontend_;
  net::Uplink uplink_;  // Declared after `frontend_`, to whose loop it posts.
};

absl::StatusOr<std::unique_ptr<SidecarServer>> SidecarServer::Start(SidecarOptions options) {
  options.node = base::Trimmed(options.node);
  if (options.node.empty()) options.node = net::HostName();
  RETURN_IF_ERROR(protocol::ValidateNode(options.node));
  RETURN_IF_ERROR(net::LoadTls(UpstreamTls(options)).status());
  ASSIGN_OR_RETURN(auto lighthouses,
                   net::ParseAddresses(options.lighthouse, protocol::kDefaultPort));
  ASSIGN_OR_RETURN(auto listener, Frontend::Bind(options.listen, protocol::kDefaultSidecarPort));
  for (const net::Address& own : listener->addresses()) {
    if (std::ranges::count(lighthouses, own) == 0) continue;
    return absl::InvalidArgumentError("the sidecar would relay to itself at " + own.ToString() +
                                      "; give the lighthouse's address");
  }
  auto impl = std::make_unique<Impl>(options, std::move(lighthouses), std::move(listener));
  RETURN_IF_ERROR(impl->Start(options.tls));
  return std::unique_ptr<SidecarServer>(new SidecarServer(std::move(impl)));
}

SidecarServer::SidecarServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
SidecarServer::~SidecarServer() = default;

const std::string& SidecarServer::address() const { return impl_->frontend().address(); }
Time SidecarServer::last_turn() const { return impl_->frontend().last_turn(); }
const SidecarCounters& SidecarServer::counters() const { return impl_->counters(); }
bool SidecarServer::StillNeeded(Time stopping_since) const {
  return impl_->StillNeeded(stopping_since);
}

}  // namespace lightship::server
