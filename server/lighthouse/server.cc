#include "server/lighthouse/server.h"

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lib/base/log.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/address.h"
#include "lib/net/advertise.h"
#include "lib/protocol/common/formats.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/validate.h"
#include "lib/protocol/lighthouse/lighthouse.h"
#include "lib/protocol/lighthouse/standby_list.h"
#include "server/dashboard/dashboard.h"
#include "server/lighthouse/access.h"
#include "server/lighthouse/event_log.h"
#include "server/lighthouse/operator_service.h"
#include "server/lighthouse/store_pool.h"
#include "server/monitor/monitor.h"
#include "server/rpc/frontend.h"
#include "server/store/sweeper.h"

namespace lightship::server {
namespace {

constexpr std::chrono::seconds kResignWait{1};
constexpr int kRefusalsRecordedPerSecond = 10;

absl::StatusOr<net::Address> Advertised(const LighthouseOptions& options,
                                        const std::vector<net::Address>& bound) {
  const auto outer = std::ranges::find_if_not(bound, &net::Address::is_local);
  const net::Address& widest = outer != bound.end() ? *outer : bound.front();
  if (base::Trimmed(options.advertise).empty()) {
    net::Address address = widest;
    if (!address.is_wildcard()) return address;
    // A certificate has the machine's name, and seldom its number.
    address.host = options.tls.any() ? net::HostName() : net::ReachableHost(net::HostName());
    return address;
  }
  const uint16_t port = widest.is_unix() ? protocol::kDefaultPort : widest.port;
  absl::StatusOr<net::Address> address = net::AdvertisedAddress(options.advertise, port);
  RETURN_IF_ERROR(base::Annotate(address.status(), "cannot advertise"));
  if (!address->is_unix() && address->port == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot advertise ", address->ToString(),
                     "; give a host and port at which ranks can reach this lighthouse"));
  }
  // The name also stays if it is where the lighthouse listens.
  const absl::StatusOr<net::Address> typed = net::ParseAddress(options.advertise, port);
  const bool needs_name = options.tls.any() || outer == bound.end();
  return needs_name && typed.ok() && net::IsOwnName(typed->host) ? typed : address;
}

// Warns of an address that names this machine and so looks public, but leads to loopback.
void WarnOfOwnNameOnLoopback(const std::vector<std::string>& listen) {
  for (const std::string& each : listen) {
    for (const net::Address& address :
         net::ParseAddresses(each, protocol::kDefaultPort).value_or(std::vector<net::Address>())) {
      const std::string reachable = net::ReachableHost(address.host);
      if (reachable == address.host) continue;
      base::Log(
          base::LogLevel::kWarning, "the name ", address.host,
          " leads to loopback here, so no other machine can reach this lighthouse; listen on ",
          reachable, " or 0.0.0.0 instead");
    }
  }
}

absl::StatusOr<AccessPolicy> MakeAccess(const LighthouseOptions& options, bool exposed) {
  AccessPolicy access{.insecure = options.insecure};
  if (!options.token_key_file.empty()) {
    ASSIGN_OR_RETURN(access.token_keys, AccessPolicy::ReadTokenKeys(options.token_key_file));
  }
  ASSIGN_OR_RETURN(access.operator_token, net::LoadToken("", options.operator_token_file));
  const bool checks_clients = !access.token_keys.empty() || !options.tls.ca.empty();
  if (exposed && !checks_clients && !options.insecure) {
    return absl::FailedPreconditionError(
        "anyone who can reach this address could join any job and read its model. Give "
        "--token-key-file or --tls-client-ca, or --insecure if the network is trusted");
  }
  // A trainer's credentials must not be enough to evict others.
  access.open_to_operators = !checks_clients;
  return access;
}

absl::StatusOr<std::unique_ptr<Listener>> BindHttp(const LighthouseOptions& options) {
  auto listener = HttpServer::Bind(options.http);
  if (!options.http_may_move || !absl::IsAlreadyExists(listener.status())) return listener;
  return HttpServer::Bind("127.0.0.1:0");
}

}  // namespace

// Feeds the state machine with messages, store replies and time, and carries out its effects. All
// of that happens on the frontend's loop.
class LighthouseServer::Impl final : private Frontend::Driver {
 public:
  Impl(LighthouseOptions options, AccessPolicy access, const protocol::LighthouseConfig& config,
       std::unique_ptr<Listener> listener)
      : options_(std::move(options)),
        access_(std::move(access)),
        core_(config, Clock::now()),
        standbys_(config.address, config.lease),
        operators_(core_, monitor_, access_),
        frontend_(std::move(listener), options_.limits, config.tick, *this) {}

  ~Impl() override {
    if (!store_) return;
    http_.reset();
    Resign();
    sweeper_.reset();
    // Free the port last. The next lighthouse to bind it has this one's seat, and takes over
    // without waiting for the lease.
    frontend_.Stop(absl::UnavailableError("the lighthouse is shutting down"));
  }

  absl::Status Start() {
    RETURN_IF_ERROR(frontend_.Open(operators_.services(), options_.tls));
    operators_.Start(frontend_.loop());
    store_.emplace(options_.store, options_.store_timeout,
                   [this] { frontend_.loop().Post([this] { FeedStoreAnswers(Clock::now()); }); });
    const Time deadline = Clock::now() + options_.store_timeout;
    frontend_.RunUntil([&] { return store_->idle() || Clock::now() >= deadline; });
    const absl::Status status = CheckLeaderRecord();
    // Even a server that has failed needs its loop to shut down.
    frontend_.Run(/*accept=*/status.ok());
    sweeper_.emplace(options_.store, options_.keep_finished,
                     [this] { return frontend_.OnLoop([&] { return LoadedKeys(); }); });
    return status;
  }

  absl::Status ServeHttp(std::unique_ptr<Listener> listener) {
    HttpServer::Options http = {.tls = options_.tls};
    if (access_.token_keys.empty()) http.hosts = options_.http_hosts;
    const Dashboard dashboard = {
        .monitor = monitor_,
        .authorize = [this](const std::string& token) { return access_.CheckReader(token); },
        .act = std::bind_front(&Impl::Act, this)};
    ASSIGN_OR_RETURN(http_, HttpServer::Start(std::move(listener), std::move(http), dashboard));
    return absl::OkStatus();
  }

  std::string url() const { return http_ ? http_->url() : ""; }
  Frontend& frontend() { return frontend_; }
  protocol::Lighthouse& core() { return core_; }
  bool has_standby() const { return standbys_.lighthouses().size() > 1; }

 private:
  absl::StatusOr<Dashboard::Targets> Act(const std::string& token, Dashboard::Action action,
                                         const v1::Selector& selector) {
    RETURN_IF_ERROR(access_.CheckOperator(token));
    RETURN_IF_ERROR(protocol::Validate(selector));
    const auto targets = [](const auto& response) -> absl::StatusOr<Dashboard::Targets> {
      if (response.has_redirect()) return absl::UnavailableError(response.redirect().reason());
      return response.targets();
    };
    return frontend_.OnLoop([&] {
      return action == Dashboard::Action::kDrain ? targets(core_.Drain(selector, Clock::now()))
                                                 : targets(core_.Evict(selector, Clock::now()));
    });
  }

  monitor::Snapshot TakeSnapshot() const {
    return {.term = core_.term(),
            .leader_address = core_.leader_address(),
            .store_error = std::string(core_.store_status().message()),
            .jobs = core_.Status(),
            .cordoned_nodes = core_.cordoned_nodes()};
  }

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
    const std::future<void> resigned = frontend_.OnLoop([&] {
      core_.Resign(Clock::now());
      return resigning_.emplace().get_future();
    });
    if (resigned.wait_for(kResignWait) == std::future_status::timeout) {
      base::Log(base::LogLevel::kWarning,
                "could not store the resignation, so a standby will wait out the lease");
    }
  }

  void OnHello(protocol::SessionId session, const v1::Hello& hello, Time now) override {
    const absl::Status allowed = access_.CheckRank(hello);
    if (allowed.ok()) return core_.OnHello(session, hello, now);
    *refusals_.sends.emplace_back(protocol::Send{{session}}).message.mutable_dismissal() =
        protocol::MakeDismissal(allowed);
    refusals_.hangups.push_back(session);
    refusals_.events.push_back({.kind = protocol::Event::Kind::kRefused,
                                .text = absl::StrCat("a rank was refused: ", allowed.message())});
  }

  bool takes_merged_reports() const override { return true; }

  void OnReport(std::span<const protocol::SessionId> sessions, v1::Report report,
                Time now) override {
    core_.OnMergedReport(sessions, std::move(report), now);
  }

  void OnClose(protocol::SessionId session, bool rank_gone, Time now) override {
    core_.OnClose(session, rank_gone, now);
  }

  void OnTick(Time now) override {
    FeedStoreAnswers(now);
    for (const v1::Event& event : monitor_.TakeSettled()) core_.Revise(event, now);
    core_.Tick(now);
    // A lighthouse that knows no leader yet may be about to lead, and is no standby.
    if (core_.leading() || !core_.leader_address().empty()) {
      if (auto request = standbys_.Tick(core_.leading(), now))
        store_->Submit(*std::move(request), now);
    }
    ticked_ = true;
  }

  void OnTurn(SessionTable& sessions) override {
    if (ticked_) sessions.SetLighthouses(standbys_.lighthouses());
    CarryOut(std::exchange(refusals_, {}), sessions);
    CarryOut(core_.TakeEffects(), sessions);
    // This follows CarryOut, so that the monitor gets a snapshot after the events that led to it.
    if (std::exchange(ticked_, false)) {
      monitor_.OnTick(Clock::now(), [this] { return TakeSnapshot(); });
    }
    if (resigning_ && core_.resigned()) std::exchange(resigning_, std::nullopt)->set_value();
  }

  bool drained() const override { return operators_.drained(); }

  void FeedStoreAnswers(Time now) {
    for (const StorePool::Answer& answer : store_->TakeAnswers(now)) {
      // A lost compare-and-swap is a normal answer, not a failure of the store.
      const bool failed = !answer.reply.ok() && !absl::IsAborted(answer.reply.status());
      monitor_.OnStoreCall({answer.write, failed, answer.took}, now);
      if (answer.key == protocol::kStandbysKey) {
        standbys_.OnStoreReply(answer.reply, now);
      } else {
        core_.OnStoreReply(answer.key, answer.reply, now);
      }
    }
  }

  void CarryOut(protocol::Effects effects, SessionTable& sessions) {
    for (protocol::Send& send : effects.sends) sessions.Deliver(std::move(send));
    sessions.HangUp(effects.hangups);
    for (protocol::StoreRequest& request : effects.store_requests) {
      store_->Submit(std::move(request), Clock::now());
    }
    for (protocol::Event& event : effects.events) {
      if (options_.on_event) options_.on_event(event);
      if (event.kind == protocol::Event::Kind::kRefused && !MayRecordRefusal()) continue;
      if (options_.log_events) LogEvent(event, *options_.store);
      monitor_.OnEvent(std::move(event), Clock::now());
    }
  }

  // Anyone can cause a refusal, so they are rate-limited to keep them from filling the log or the
  // history.
  bool MayRecordRefusal() {
    if (const Time now = Clock::now(); now >= refusals_counted_until_) {
      refusals_counted_until_ = now + std::chrono::seconds(1);
      refusals_recorded_ = 0;
    }
    return ++refusals_recorded_ <= kRefusalsRecordedPerSecond;
  }

  const LighthouseOptions options_;
  const AccessPolicy access_;
  protocol::Effects refusals_;
  Time refusals_counted_until_;
  int refusals_recorded_ = 0;
  protocol::Lighthouse core_;
  protocol::StandbyList standbys_;
  bool ticked_ = false;
  monitor::Monitor monitor_;
  OperatorService operators_;
  Frontend frontend_;
  std::optional<StorePool> store_;  // Declared after `frontend_`, to whose loop it posts.
  std::optional<Sweeper> sweeper_;
  std::optional<std::promise<void>> resigning_;
  std::unique_ptr<HttpServer> http_;
};

absl::StatusOr<std::unique_ptr<LighthouseServer>> LighthouseServer::Start(
    LighthouseOptions options) {
  if (!options.store) {
    ASSIGN_OR_RETURN(options.store, OpenStore("memory:"));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener,
                   Frontend::Bind(options.listen, protocol::kDefaultPort));
  const net::Address bound = listener->addresses().front();
  ASSIGN_OR_RETURN(const net::Address advertised, Advertised(options, listener->addresses()));
  WarnOfOwnNameOnLoopback(options.listen);
  const protocol::LighthouseConfig config = {
      .address = advertised.ToString(),
      .seat = absl::StrCat(net::HostName(), " ", base::Printable(bound.ToString())),
      .lease = options.lease.value_or(options.store->default_lease()),
      .gather = options.gather,
      .max_record_bytes = options.store->max_record_bytes(),
      .random = base::RandomId,
      .unix_ms = [] { return absl::ToUnixMillis(absl::Now()); },
  };
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> http, BindHttp(options));
  ASSIGN_OR_RETURN(AccessPolicy access,
                   MakeAccess(options, listener->exposed() || (http && http->exposed())));
  auto impl =
      std::make_unique<Impl>(std::move(options), std::move(access), config, std::move(listener));
  RETURN_IF_ERROR(impl->Start());
  if (http) RETURN_IF_ERROR(impl->ServeHttp(std::move(http)));
  return std::unique_ptr<LighthouseServer>(new LighthouseServer(std::move(impl)));
}

LighthouseServer::LighthouseServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
LighthouseServer::~LighthouseServer() = default;

const std::string& LighthouseServer::address() const { return impl_->frontend().address(); }

std::string LighthouseServer::url() const { return impl_->url(); }

std::vector<protocol::JobStatus> LighthouseServer::Status() const {
  return impl_->frontend().OnLoop([&] { return impl_->core().Status(); });
}

void LighthouseServer::GiveWay() {
  impl_->frontend().OnLoop([&] { impl_->core().GiveWay(Clock::now()); });
}

bool LighthouseServer::StillNeeded() {
  return impl_->frontend().OnLoop([&] { return impl_->core().StillNeeded(Clock::now()); });
}

bool LighthouseServer::HandingOver() {
  return impl_->frontend().OnLoop(
      [&] { return impl_->core().HandingOver(impl_->has_standby(), Clock::now()); });
}

Time LighthouseServer::last_turn() const { return impl_->frontend().last_turn(); }

bool LighthouseServer::leading() const {
  return impl_->frontend().OnLoop([&] { return impl_->core().leading(); });
}

}  // namespace lightship::server
