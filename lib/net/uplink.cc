#include "lib/net/uplink.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/net/dial.h"
#include "lib/net/leader_probe.h"
#include "lib/net/tls_probe.h"
#include "lib/protocol/common/leader_search.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {
namespace {

// A batch is closed at this size, so that with its last message it stays within the limit.
constexpr size_t kBatchBytes = 256 << 10;
constexpr size_t kMostQueuedBatches = 256;

gpr_timespec ToGrpc(Time deadline) {
  const int64_t nanoseconds = std::max<int64_t>((deadline - Clock::now()).count(), 0);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(nanoseconds, GPR_TIMESPAN));
}

// The gRPC objects of one stream. The uplink's thread owns it, and alone reads `incoming`.
struct Stream {
  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> call;
  v1::SessionResponse incoming;
};

// An asynchronous operation on a stream. Its address is its tag in the completion queue.
struct Operation {
  bool running = false;
};

// The part of the open stream that other threads reach too.
struct OpenStream {
  bool idle() const { return !start.running && !read.running && !write.running; }

  Stream* stream = nullptr;  // Null between streams.
  Operation start, read, write;
  bool writable = false;
  bool abandoned = false;
  std::deque<v1::SessionRequest> queued;
  size_t last_queued_bytes = 0;
};

// Only an address that can be dialled counts as a redirect.
std::string IfAddress(const std::string& text) { return ParseAddress(text).ok() ? text : ""; }

}  // namespace

class Uplink::Impl {
 public:
  Impl(Settings settings, Listener& listener)
      : settings_(std::move(settings)), listener_(listener), search_(settings_.addresses.size()) {}

  ~Impl() {
    Stop();
    if (thread_.joinable()) thread_.join();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Start() {
    thread_ = std::thread([this] { Run(); });
  }

  void Stop() {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
    Abandon();
    wake_.NotifyAll();
  }

  void Send(std::vector<v1::RankMessage> messages) {
    const base::MutexLock lock(mutex_);
    if (open_.stream == nullptr || open_.abandoned) return;
    for (v1::RankMessage& message : messages) {
      search_.OnSend(message);
      if (open_.queued.empty() || open_.last_queued_bytes >= kBatchBytes) {
        open_.queued.emplace_back();
        open_.last_queued_bytes = 0;
      }
      open_.last_queued_bytes += message.ByteSizeLong();
      *open_.queued.back().add_messages() = std::move(message);
    }
    if (open_.queued.size() > kMostQueuedBatches) {
      open_.queued.clear();
      open_.writable = false;
      open_.stream->context.TryCancel();
    }
    Flush();
  }

  void Reconnect(const std::string& redirect, bool silent) {
    const base::MutexLock lock(mutex_);
    search_.OnHangUp(IfAddress(redirect), silent);
    Abandon();
  }

 private:
  using Probe = protocol::LeaderSearch::Probe;

  void Run() {
    next_tick_ = Clock::now() + settings_.tick;
    Target target(settings_.addresses.front());
    for (Duration back_off{}; Rest(back_off);) {
      const base::MutexLock lock(mutex_);
      const protocol::LeaderSearch::Target next = search_.Open();
      {
        const base::MutexUnlock unlock(mutex_);
        target = next.redirect.empty() ? Target(settings_.addresses[next.address])
                                       : target.RedirectedTo(*ParseAddress(next.redirect));
        Serve(target);
      }
      back_off = search_.OnEnded();
    }
  }

  // Waits between streams, and keeps ticking. False if the uplink is stopping.
  bool Rest(Duration length) {
    for (const Time until = Clock::now() + length;; TickIfDue()) {
      const base::MutexLock lock(mutex_);
      const auto stopping = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; };
      if (wake_.WaitUntil(mutex_, std::min(until, next_tick_), stopping)) return false;
      if (Clock::now() >= until) return true;
    }
  }

  void TickIfDue() {
    if (Clock::now() < next_tick_) return;
    listener_.OnTick();
    next_tick_ = Clock::now() + settings_.tick;
  }

  // Runs one stream to its end.
  void Serve(const Target& target) {
    const absl::StatusOr<TlsKeys> tls = LoadTls(settings_.tls);
    if (!tls.ok()) return listener_.OnClosed(absl::UnauthenticatedError(tls.status().message()));
    Stream stream;
    stream.channel = Dial(target, *tls, settings_.max_message_bytes);
    stream.call = v1::LighthouseService::NewStub(stream.channel)
                      ->PrepareAsyncSession(&stream.context, &queue_);
    {
      const base::MutexLock lock(mutex_);
      open_ = {.stream = &stream, .start = {.running = true}};
      stream.call->StartCall(&open_.start);
      if (stopping_) Abandon();
    }
    listener_.OnOpening();
    RelocateIfRemote(target);
    Exchange(stream);
    grpc::Status status;
    Operation finish;
    stream.call->Finish(&status, &finish);
    Next();

    const base::MutexLock lock(mutex_);
    const bool abandoned = std::exchange(open_, {}).abandoned;
    const bool answered = search_.answered();
    if (search_.superseded()) status = {grpc::UNAVAILABLE, "another lighthouse has taken over"};
    const base::MutexUnlock unlock(mutex_);
    ever_answered_ = ever_answered_ || answered;
    if (!abandoned) listener_.OnClosed(Explain(status, target, *tls, answered));
  }

  // Reads and writes until the stream has no operation running.
  void Exchange(Stream& stream) {
    std::optional<LeaderProbe> probe;
    for (bool idle = false; !idle;) {
      const auto [operation, ok] = Next();
      std::optional<Probe> first_probe;
      {
        const base::MutexLock lock(mutex_);
        if (operation == &open_.read && ok) {
          first_probe = search_.OnResponse(stream.incoming);
          const base::MutexUnlock unlock(mutex_);
          listener_.OnResponse(stream.incoming);
        }
        operation->running = false;
        open_.writable = ok && (open_.writable || operation == &open_.start);
        if (ok && operation != &open_.write) {
          open_.read.running = true;
          stream.call->Read(&stream.incoming, &open_.read);
        }
        Flush();
        idle = open_.idle();
      }
      if (!first_probe) continue;
      probe.emplace(settings_, *std::move(first_probe),
                    std::bind_front(&Impl::OnProbeAnswer, this));
    }
  }

  std::optional<Probe> OnProbeAnswer(const std::string& leader) {
    const base::MutexLock lock(mutex_);
    std::optional<Probe> next = search_.OnProbeAnswer(IfAddress(leader));
    if (search_.superseded()) open_.stream->context.TryCancel();
    return next;
  }

  // A new rank whose sidecar is down connects to the lighthouse itself. Its data port is then on
  // loopback, where other machines cannot reach it, so it is told to move as a sidecar would tell
  // it.
  void RelocateIfRemote(const Target& target) {
    {
      const base::MutexLock lock(mutex_);
      const v1::Hello* hello = search_.unanswered_hello();
      if (hello == nullptr || !hello->may_relocate() || hello->relayed() ||
          hello->endpoint().birth() != 0) {
        return;
      }
    }
    const Address local = {.host = LocalHostFor(target.address).value_or("127.0.0.1")};
    if (local.is_local()) return;
    v1::SessionResponse response;
    response.add_deliveries()->mutable_message()->mutable_redirect()->set_relocate_to(local.host);
    listener_.OnResponse(response);
  }

  absl::Status Explain(const grpc::Status& status, const Target& target, const TlsKeys& tls,
                       bool answered) const {
    // If a stream without TLS has worked before, looking for a TLS fault would only slow a
    // failover.
    if (!answered && (tls.any() || !ever_answered_) && MayBeTls(status.error_message())) {
      absl::Status fault = FindTlsFault(target.address, tls, target.name);
      if (!fault.ok()) return fault;
    }
    std::string why = status.ok() ? "it closed the stream" : status.error_message();
    if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) why = "that is no lighthouse";
    return absl::UnavailableError(absl::StrCat(target.address.ToString(), ": ", why));
  }

  std::pair<Operation*, bool> Next() {
    void* tag = nullptr;
    bool ok = false;
    do {
      TickIfDue();
    } while (queue_.AsyncNext(&tag, &ok, ToGrpc(next_tick_)) != grpc::CompletionQueue::GOT_EVENT);
    return {static_cast<Operation*>(tag), ok};
  }

  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!open_.writable || open_.write.running || open_.queued.empty()) return;
    open_.write.running = true;
    open_.stream->call->Write(open_.queued.front(), &open_.write);
    open_.queued.pop_front();
  }

  void Abandon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (open_.stream == nullptr) return;
    open_.abandoned = true;
    open_.stream->context.TryCancel();
  }

  const Settings settings_;
  Listener& listener_;
  // Only the uplink's thread uses these three.
  grpc::CompletionQueue queue_;
  Time next_tick_;
  bool ever_answered_ = false;

  base::Mutex mutex_;
  base::CondVar wake_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  protocol::LeaderSearch search_ ABSL_GUARDED_BY(mutex_);
  OpenStream open_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

Uplink::Uplink(Settings settings, Listener& listener)
    : impl_(std::make_unique<Impl>(std::move(settings), listener)) {}

Uplink::~Uplink() = default;

void Uplink::Start() { impl_->Start(); }
void Uplink::Stop() { impl_->Stop(); }
void Uplink::Send(std::vector<v1::RankMessage> messages) { impl_->Send(std::move(messages)); }
void Uplink::Reconnect(const std::string& redirect, bool silent) {
  impl_->Reconnect(redirect, silent);
}

}  // namespace lightship::net
