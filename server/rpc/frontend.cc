#include "server/rpc/frontend.h"

#include <algorithm>
#include <utility>

#include "lib/base/status_macros.h"

namespace lightship::server {
namespace {
// Streams that have used up their time slice resume when the loop is idle, or after this long.
constexpr Duration kLongestResumeDelay = std::chrono::milliseconds(5);
}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Frontend::Bind(const std::vector<std::string>& listen,
                                                         uint16_t default_port) {
  if (listen.empty()) return absl::InvalidArgumentError("there is no address to listen on");
  std::vector<net::Address> addresses;
  for (const std::string& text : listen) {
    ASSIGN_OR_RETURN(const auto some, net::ParseAddresses(text, default_port));
    addresses.insert(addresses.end(), some.begin(), some.end());
  }
  return Listener::Bind(addresses);
}

Frontend::Frontend(std::unique_ptr<Listener> listener, const StreamLimits& limits, Duration tick,
                   Driver& driver, size_t bytes_per_second)
    : address_(listener->addresses().front().ToString()),
      tick_(tick),
      driver_(driver),
      listener_(std::move(listener)),
      sessions_(driver, limits.max_channels),
      streams_(limits, bytes_per_second, sessions_) {}

absl::Status Frontend::Open(std::vector<grpc::Service*> services, const net::TlsFiles& tls) {
  if (!tls.ca.empty() && tls.cert.empty()) {
    return absl::InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key");
  }
  services.push_back(streams_.service());
  ASSIGN_OR_RETURN(rpc_, RpcServer::Start(services, tls));
  streams_.Start(loop());
  return absl::OkStatus();
}

void Frontend::RunUntil(const std::function<bool()>& done) {
  while (true) {
    if (const Time now = Clock::now(); now >= next_tick_) {
      last_turn_ = now;
      driver_.OnTick(now);
      streams_.Tick(now);
      // Count from the end of the tick. Otherwise ticks that take as long as their interval would
      // leave no time for messages.
      next_tick_ = Clock::now() + tick_;
    }
    do {
      driver_.OnTurn(sessions_);
    } while (streams_.Flush());
    if (done()) return;
    const bool busy = loop().RunOne(std::min(next_tick_, streams_.next_due()));
    const Time now = Clock::now();
    if (now < streams_.next_due()) {
      resumed_at_ = now;
    } else if (!busy || now - resumed_at_ >= kLongestResumeDelay) {
      streams_.Resume(now);
      resumed_at_ = Clock::now();
    }
  }
}

void Frontend::Run(bool accept) {
  thread_ = std::thread(
      [this] { RunUntil([&] { return stopping_ && streams_.drained() && driver_.drained(); }); });
  if (accept) listener_->Accept([this](int fd) { rpc_->Adopt(fd); });
}

void Frontend::Stop(const absl::Status& why) {
  listener_.reset();
  OnLoop([&] { streams_.EndAll(why); });
  rpc_->Shutdown();
  OnLoop([&] { stopping_ = true; });
  thread_.join();
}

}  // namespace lightship::server
