#include "lib/net/dialer.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <future>
#include <list>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/random.h"
#include "lib/base/text.h"
#include "lib/net/dial_schedule.h"
#include "lib/net/grpc_time.h"
#include "lib/net/tls_probe.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {
namespace {

// How often a search looks at the lookups and at the check of TLS, which run on other threads.
constexpr Duration kPollInterval = std::chrono::milliseconds(20);
// A try is given up after this long, or after this many gaps between tries if that is longer.
constexpr Duration kShortestTry = std::chrono::seconds(4);
constexpr int kGapsInTry = 10;
// A connection that has waited longer than this for its turn says little about the server now.
constexpr Duration kLongestUnused = std::chrono::seconds(1);
// A fault of TLS is final for a new rank, so other addresses get this long to answer first.
constexpr Duration kTimeBeforeTlsIsFinal = std::chrono::seconds(2);
// One lookup can be many queries, as in a pod with its list of domains to search, and all of a
// job's ranks reconnect at once. So a name's last answer serves until a search has gone on for the
// first of these. The gap between lookups then grows to the second, which must leave the ranks
// time to follow each other to a new address within heartbeat_timeout.
constexpr Duration kShortestGapBetweenLookups = std::chrono::milliseconds(250);
constexpr Duration kLongestGapBetweenLookups = std::chrono::seconds(1);

// One connection, and the empty session on it. Its address is its tag in the completion queue.
struct Try {
  Try(Dialer::Connection opened, TlsKeys keys, Time until)
      : connection(std::move(opened)), tls(std::move(keys)), deadline(until) {}

  Dialer::Connection connection;
  TlsKeys tls;
  Time deadline;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncResponseReader<v1::SessionResponse>> call;
  v1::SessionResponse response;
  grpc::Status status;
  std::optional<Time> answered_at;

  std::string address() const { return connection.target.address.ToString(); }
};

absl::Status Unreachable(const Target& target, absl::string_view why) {
  return absl::UnavailableError(absl::StrCat(target.ToString(), ": ", why));
}

}  // namespace

class Dialer::Impl {
 public:
  Impl(TlsFiles tls, int max_message_bytes, NameCache& names)
      : tls_(std::move(tls)), max_message_bytes_(max_message_bytes), names_(names) {}

  ~Impl() {
    Reset();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Begin(std::vector<Target> targets, Time start, Duration retry_gap) {
    targets_ = std::move(targets);
    try_timeout_ = std::max(kShortestTry, kGapsInTry * retry_gap);
    resolved_.clear();
    failure_ = absl::OkStatus();
    if (tls_checked()) tls_check_ = {};
    searching_since_ = std::min(searching_since_, Clock::now());
    const std::vector<std::string> addresses = Resolve(DialSchedule::kHeadStart);
    start_ = std::max(start, Clock::now());
    schedule_.Begin(addresses, start_, retry_gap);
  }

  std::optional<absl::StatusOr<Connection>> Poll(Time deadline) {
    const Time now = Clock::now();
    if (std::optional<Connection> winner = TakeWinner(now)) return *std::move(winner);
    for (const std::string& address : Resolve({})) schedule_.Add(address, std::max(now, start_));
    if (const auto address = schedule_.TakeDue(now)) Start(resolved_.at(*address));
    Collect(std::min({deadline, schedule_.next_due(), now + kPollInterval}));
    if (std::optional<Connection> winner = TakeWinner(Clock::now())) return *std::move(winner);
    if (tls_checked()) FinishTlsCheck();
    if (failure_.ok()) return std::nullopt;
    return std::exchange(failure_, absl::OkStatus());
  }

  void Reset() {
    std::erase_if(tries_, [](const Try& each) { return each.answered_at.has_value(); });
    for (Try& each : tries_) each.context.TryCancel();
    void* tag = nullptr;
    bool ok = false;
    for (size_t running = tries_.size(); running > 0; --running) queue_.Next(&tag, &ok);
    tries_.clear();
    schedule_ = {};
    won_before_ = false;
    searching_since_ = kNever;
  }

 private:
  // Returns the numeric addresses of the targets that were not known before, best first.
  std::vector<std::string> Resolve(Duration patience) {
    std::vector<Address> names;
    names.reserve(targets_.size());
    for (const Target& target : targets_) names.push_back(target.address);
    const Duration searched = Clock::now() - searching_since_;
    names_.Refresh(names,
                   searched < kShortestGapBetweenLookups
                       ? NameCache::kAnyAge
                       : std::min(searched, kLongestGapBetweenLookups),
                   patience);
    std::vector<std::string> added;
    absl::Status unresolved;
    for (const Target& target : targets_) {
      absl::StatusOr<std::vector<Address>> numbers = names_.Find(target.address);
      unresolved.Update(numbers.status());
      if (!numbers.ok()) continue;
      // The last winner was of no use. It must not hide the name's other addresses for ever.
      if (won_before_) std::ranges::shuffle(*numbers, random_);
      for (const Address& number : *numbers) {
        std::string address = number.ToString();
        if (resolved_.emplace(address, target.At(number)).second)
          added.push_back(std::move(address));
      }
    }
    if (resolved_.empty()) failure_ = unresolved;
    return added;
  }

  void Start(const Target& target) {
    absl::StatusOr<TlsKeys> tls = LoadTls(tls_);
    if (!tls.ok()) {
      failure_ = absl::UnauthenticatedError(tls.status().message());
      return schedule_.OnFailure(target.address.ToString(), Clock::now());
    }
    const Time deadline = Clock::now() + try_timeout_;
    Connection connection{target, Dial(target, *tls, max_message_bytes_, try_timeout_)};
    Try& added = tries_.emplace_back(std::move(connection), *std::move(tls), deadline);
    added.context.set_deadline(ToGrpc(deadline));
    // As a unary call, the session is one operation: an empty request, and then its end.
    grpc::TemplatedGenericStub<v1::SessionRequest, v1::SessionResponse> stub(
        added.connection.channel);
    added.call = stub.PrepareUnaryCall(
        &added.context, absl::StrCat("/", v1::LighthouseService::service_full_name(), "/Session"),
        v1::SessionRequest(), &queue_);
    added.call->StartCall();
    added.call->Finish(&added.response, &added.status, &added);
  }

  // Waits for one try to end.
  void Collect(Time deadline) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, ToGrpc(deadline)) != grpc::CompletionQueue::GOT_EVENT) return;
    Try& ended = *static_cast<Try*>(tag);
    if (ended.status.ok()) {
      ended.answered_at = Clock::now();
      return schedule_.OnAnswer(ended.address());
    }
    OnFailed(ended);
    tries_.remove_if([&](const Try& each) { return &each == tag; });
  }

  void OnFailed(const Try& failed) {
    const Target& target = failed.connection.target;
    // gRPC may give up on the connection a moment before the call's deadline.
    if (failed.deadline - Clock::now() < kPollInterval) {
      failure_ = Unreachable(target, "no answer for " + base::FormatDuration(try_timeout_));
      return;
    }
    schedule_.OnFailure(failed.address(), Clock::now());
    const std::string said = failed.status.error_message();
    const bool stranger = failed.status.error_code() == grpc::StatusCode::UNIMPLEMENTED;
    const absl::Status plain = Unreachable(target, stranger ? "that is no lighthouse" : said);
    // If a connection without TLS has worked before, TLS is not the trouble.
    if (!MayBeTls(said) || (!tls_.any() && ever_won_)) {
      failure_ = plain;
    } else if (!tls_check_.valid()) {
      // The check takes up to half a second, which must not hold up the other addresses.
      tls_suspect_ = failed.address();
      tls_check_ = std::async(std::launch::async | std::launch::deferred, [=, tls = failed.tls] {
        const absl::Status fault = FindTlsFault(target.address, tls, target.name);
        return fault.ok() ? plain : fault;
      });
    }
  }

  bool tls_checked() const {
    return tls_check_.valid() && tls_check_.wait_for(Duration()) != std::future_status::timeout;
  }

  void FinishTlsCheck() {
    failure_ = tls_check_.get();
    const bool others_may_answer =
        Clock::now() - start_ < kTimeBeforeTlsIsFinal &&
        std::ranges::any_of(
            tries_, [&](const Try& each) { return each.address() != tls_suspect_; });
    if (others_may_answer) failure_ = absl::UnavailableError(failure_.message());
  }

  std::optional<Connection> TakeWinner(Time now) {
    std::erase_if(tries_, [&](const Try& each) {
      return now - each.answered_at.value_or(now) > kLongestUnused;
    });
    for (const std::string& address : schedule_.Eligible(now)) {
      const auto winner = std::ranges::find_if(
          tries_, [&](const Try& each) { return each.answered_at && each.address() == address; });
      if (winner == tries_.end()) continue;
      Connection connection = std::move(winner->connection);
      tries_.erase(winner);
      ever_won_ = won_before_ = true;
      return connection;
    }
    return std::nullopt;
  }

  const TlsFiles tls_;
  const int max_message_bytes_;
  NameCache& names_;
  std::minstd_rand random_{base::RandomId()};
  bool ever_won_ = false;
  bool won_before_ = false;        // Since the last Reset.
  Time searching_since_ = kNever;  // The first Begin since then.

  std::vector<Target> targets_;
  std::map<std::string, Target> resolved_;  // By numeric address.
  Time start_;
  Duration try_timeout_{};
  absl::Status failure_;  // The latest that Poll has yet to report.

  DialSchedule schedule_;
  grpc::CompletionQueue queue_;
  std::list<Try> tries_;
  std::string tls_suspect_;
  std::future<absl::Status> tls_check_;
};

Dialer::Dialer(TlsFiles tls, int max_message_bytes, NameCache& names)
    : impl_(std::make_unique<Impl>(std::move(tls), max_message_bytes, names)) {}

Dialer::~Dialer() = default;

void Dialer::Begin(std::vector<Target> targets, Time start, Duration retry_gap) {
  impl_->Begin(std::move(targets), start, retry_gap);
}

std::optional<absl::StatusOr<Dialer::Connection>> Dialer::Poll(Time deadline) {
  return impl_->Poll(deadline);
}

void Dialer::Reset() { impl_->Reset(); }

}  // namespace lightship::net
