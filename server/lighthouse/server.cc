#include "server/lighthouse/server.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lib/base/log.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/address.h"
#include "lib/protocol/formats.h"
#include "lib/protocol/lighthouse.h"
#include "lib/protocol/limits.h"
#include "server/lighthouse/event_log.h"
#include "server/lighthouse/listener.h"
#include "server/lighthouse/rpc_server.h"
#include "server/lighthouse/session_table.h"
#include "server/lighthouse/store_pool.h"
#include "server/lighthouse/stream_service.h"
#include "server/store/sweeper.h"

namespace lightship::server {
namespace {

constexpr std::chrono::seconds kResignWait{1};

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool IsWildcard(const net::Address& address) {
  return address.host == "0.0.0.0" || address.host == "::";
}

absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::vector<std::string>& listen) {
  if (listen.empty()) return absl::InvalidArgumentError("there is no address to listen on");
  std::vector<net::Address> addresses;
  for (const std::string& text : listen) {
    ASSIGN_OR_RETURN(const auto some, net::ParseAddresses(text, protocol::kDefaultPort));
    addresses.insert(addresses.end(), some.begin(), some.end());
  }
  return Listener::Bind(addresses);
}

absl::StatusOr<net::Address> Advertised(const std::string& wanted, net::Address bound) {
  if (base::Trimmed(wanted).empty()) {
    if (IsWildcard(bound)) bound.host = HostName();
    return bound;
  }
  const uint16_t port = bound.is_unix() ? protocol::kDefaultPort : bound.port;
  ASSIGN_OR_RETURN(net::Address address, net::ParseAddress(wanted, port));
  if (!address.is_unix() && (IsWildcard(address) || address.port == 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot advertise ", address.ToString(),
                     "; give a host and port at which ranks can reach this lighthouse"));
  }
  return address;
}

}  // namespace

// Feeds the state machine with messages, store replies and time, and carries out its effects. All
// of that happens on the loop: on Start's thread at first, and then on `thread_`.
class LighthouseServer::Impl {
 public:
  Impl(LighthouseOptions options, const protocol::LighthouseConfig& config,
       std::unique_ptr<Listener> listener)
      : options_(std::move(options)),
        address_(listener->addresses().front().ToString()),
        tick_(config.tick),
        listener_(std::move(listener)),
        core_(config, Clock::now()),
        sessions_(core_, options_.limits.max_channels),
        streams_(options_.limits, sessions_) {}

  ~Impl() {
    if (!thread_.joinable()) return;
    Resign();
    sweeper_.reset();
    // Only now is the seat free: whoever binds the port next takes over without waiting.
    listener_.reset();
    OnLoop([&] { streams_.EndAll(absl::UnavailableError("the lighthouse is shutting down")); });
    rpc_->Shutdown();
    OnLoop([&] { stopping_ = true; });
    thread_.join();
  }

  absl::Status Start() {
    ASSIGN_OR_RETURN(rpc_, RpcServer::Start({streams_.service()}));
    streams_.Start(rpc_->loop());
    store_.emplace(options_.store, options_.store_timeout,
                   [this] { rpc_->loop().Post([this] { FeedStoreAnswers(Clock::now()); }); });
    const Time deadline = Clock::now() + options_.store_timeout;
    RunUntil([&] { return store_->idle() || Clock::now() >= deadline; });
    const absl::Status status = CheckLeaderRecord();
    // Even a server that has failed needs its loop to shut down.
    thread_ = std::thread([this] { RunUntil([&] { return stopping_ && streams_.drained(); }); });
    if (status.ok()) listener_->Accept([this](int fd) { rpc_->Adopt(fd); });
    sweeper_.emplace(options_.store, options_.keep_finished,
                     [this] { return OnLoop([&] { return LoadedKeys(); }); });
    return status;
  }

  Time last_turn() const { return last_turn_; }
  const std::string& address() const { return address_; }
  const protocol::Lighthouse& core() const { return core_; }

  // Runs `task` on the loop, and waits for its result.
  template <typename Task>
  std::invoke_result_t<Task> OnLoop(Task task) {
    const auto call = std::make_shared<std::packaged_task<std::invoke_result_t<Task>()>>(task);
    auto result = call->get_future();
    rpc_->loop().Post([call] { (*call)(); });
    return result.get();
  }

 private:
  absl::Status CheckLeaderRecord() const {
    const absl::Status status = core_.store_status();
    if (!absl::IsDataLoss(status) && !absl::IsFailedPrecondition(status)) return absl::OkStatus();
    return {status.code(),
            absl::StrCat(status.message(), ". It has been left untouched. To start anyway, move ",
                         options_.store->Describe(protocol::kLeaderKey),
                         " away, which loses no job, or use another store")};
  }

  std::optional<std::set<std::string>> LoadedKeys() const {
    if (!core_.leading()) return std::nullopt;
    std::set<std::string> keys;
    for (const protocol::JobStatus& job : core_.Status()) keys.insert(protocol::JobKey(job.id));
    return keys;
  }

  void Resign() {
    const std::future<void> resigned = OnLoop([&] {
      core_.Resign(Clock::now());
      return resigning_.emplace().get_future();
    });
    if (resigned.wait_for(kResignWait) == std::future_status::timeout) {
      base::Log(base::LogLevel::kWarning,
                "could not store the resignation, so a standby will wait out the lease");
    }
  }

  void RunUntil(const std::function<bool()>& done) {
    while (true) {
      if (const Time now = Clock::now(); now >= next_tick_) Tick(now);
      do {
        CarryOut(core_.TakeEffects());
      } while (streams_.Flush());
      if (resigning_ && core_.resigned()) std::exchange(resigning_, std::nullopt)->set_value();
      if (done()) return;
      rpc_->loop().RunOne(next_tick_);
    }
  }

  void Tick(Time now) {
    last_turn_ = now;
    next_tick_ = now + tick_;
    FeedStoreAnswers(now);
    core_.Tick(now);
    streams_.Tick(now);
  }

  void FeedStoreAnswers(Time now) {
    for (const StorePool::Answer& answer : store_->TakeAnswers(now)) {
      core_.OnStoreReply(answer.key, answer.reply, now);
    }
  }

  void CarryOut(protocol::Effects effects) {
    for (protocol::Send& send : effects.sends) sessions_.Deliver(std::move(send));
    sessions_.HangUp(effects.hangups);
    for (protocol::StoreRequest& request : effects.store_requests) {
      store_->Submit(std::move(request), Clock::now());
    }
    for (const protocol::Event& event : effects.events) {
      if (options_.log_events) LogEvent(event, *options_.store);
      if (options_.on_event) options_.on_event(event);
    }
  }

  const LighthouseOptions options_;
  const std::string address_;
  const Duration tick_;
  std::unique_ptr<Listener> listener_;
  protocol::Lighthouse core_;
  SessionTable sessions_;
  StreamService streams_;
  std::unique_ptr<RpcServer> rpc_;
  std::optional<StorePool> store_;  // Stops before the loop to which it posts.
  std::optional<Sweeper> sweeper_;
  std::atomic<Time> last_turn_;
  Time next_tick_;
  std::optional<std::promise<void>> resigning_;
  bool stopping_ = false;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<LighthouseServer>> LighthouseServer::Start(
    LighthouseOptions options) {
  if (!options.store) {
    ASSIGN_OR_RETURN(options.store, OpenStore("memory:"));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Bind(options.listen));
  const net::Address bound = listener->addresses().front();
  ASSIGN_OR_RETURN(const net::Address advertised, Advertised(options.advertise, bound));
  const protocol::LighthouseConfig config = {
      .address = advertised.ToString(),
      .seat = absl::StrCat(base::Printable(HostName()), " ", base::Printable(bound.ToString())),
      .lease = options.lease,
      .gather = options.gather,
      .random = base::RandomId,
      .unix_ms = [] { return absl::ToUnixMillis(absl::Now()); },
  };
  auto impl = std::make_unique<Impl>(std::move(options), config, std::move(listener));
  RETURN_IF_ERROR(impl->Start());
  return std::unique_ptr<LighthouseServer>(new LighthouseServer(std::move(impl)));
}

LighthouseServer::LighthouseServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
LighthouseServer::~LighthouseServer() = default;

const std::string& LighthouseServer::address() const { return impl_->address(); }

std::vector<protocol::JobStatus> LighthouseServer::Status() const {
  return impl_->OnLoop([&] { return impl_->core().Status(); });
}

Time LighthouseServer::last_turn() const { return impl_->last_turn(); }

bool LighthouseServer::leading() const {
  return impl_->OnLoop([&] { return impl_->core().leading(); });
}

}  // namespace lightship::server
