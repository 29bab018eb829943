#include "lib/net/uplink.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/net/dial.h"
#include "lib/net/leader_probe.h"
#include "lib/net/tls_probe.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {
namespace {

constexpr Duration kShortestBackOff = std::chrono::milliseconds(5);
// Short, because a new leader gives ranks only heartbeat_timeout to find it.
constexpr Duration kLongestBackOff = std::chrono::milliseconds(200);
// A batch is closed at this size, so that with its last message it stays within the limit.
constexpr size_t kBatchBytes = 256 << 10;
constexpr size_t kMostQueuedBatches = 256;

gpr_timespec ToGrpc(Time deadline) {
  const int64_t nanoseconds = std::max<int64_t>((deadline - Clock::now()).count(), 0);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(nanoseconds, GPR_TIMESPAN));
}

struct Stream {
  // The addresses of these are the completion queue's tags.
  struct Operation {
    bool running = false;
  };

  bool idle() const { return !start.running && !read.running && !write.running; }

  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> call;
  Operation start, read, write, finish;
  bool writable = false;
  bool abandoned = false;
  v1::SessionResponse incoming;
  std::deque<v1::SessionRequest> queued;
  size_t last_queued_bytes = 0;
  // For a scout: the first Hello to be welcomed, and until then those that have no answer yet.
  std::optional<v1::Hello> welcomed;
  std::map<uint64_t, v1::Hello> hellos;
  bool superseded = false;
  std::optional<LeaderProbe> scout;
};

}  // namespace

class Uplink::Impl {
 public:
  Impl(Settings settings, Listener& listener)
      : settings_(std::move(settings)), listener_(listener) {}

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
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    Abandon();
    wake_.notify_all();
  }

  void Send(std::vector<v1::RankMessage> messages) {
    const std::lock_guard lock(mutex_);
    if (stream_ == nullptr || stream_->abandoned) return;
    for (v1::RankMessage& message : messages) {
      if (message.has_hello() && !stream_->welcomed) {
        stream_->hellos[message.channel()] = message.hello();
      }
      if (message.has_hangup()) stream_->hellos.erase(message.channel());
      if (stream_->queued.empty() || stream_->last_queued_bytes >= kBatchBytes) {
        stream_->queued.emplace_back();
        stream_->last_queued_bytes = 0;
      }
      stream_->last_queued_bytes += message.ByteSizeLong();
      *stream_->queued.back().add_messages() = std::move(message);
    }
    if (stream_->queued.size() > kMostQueuedBatches) {
      stream_->queued.clear();
      stream_->writable = false;
      stream_->context.TryCancel();
    }
    Flush();
  }

  void Reconnect(const std::string& redirect, bool silent) {
    const std::lock_guard lock(mutex_);
    silent_ = silent;
    if (const auto address = ParseAddress(redirect); address.ok()) redirect_ = *address;
    Abandon();
  }

 private:
  void Run() {
    next_tick_ = Clock::now() + settings_.tick;
    Duration back_off{};
    size_t next = 0;
    Target target(settings_.addresses.front());
    for (bool redirected = false, served = false; Rest(back_off);) {
      std::optional<Address> leader;
      {
        // Following only one redirect at a time keeps a stale leader's address from trapping us.
        const std::lock_guard lock(mutex_);
        if (!redirected || served) leader = redirect_;
        redirect_.reset();
        if (!std::exchange(silent_, false) && served) next = 0;
      }
      redirected = leader.has_value();
      target = leader ? target.RedirectedTo(*leader)
                      : Target(settings_.addresses[next++ % settings_.addresses.size()]);
      served = Serve(target);
      back_off = served ? Duration() : std::clamp(2 * back_off, kShortestBackOff, kLongestBackOff);
    }
  }

  // False if the uplink is stopping.
  bool Rest(Duration length) {
    for (const Time until = Clock::now() + length;; TickIfDue()) {
      std::unique_lock lock(mutex_);
      if (wake_.wait_until(lock, std::min(until, next_tick_), [&] { return stopping_; })) {
        return false;
      }
      if (Clock::now() >= until) return true;
    }
  }

  void TickIfDue() {
    if (Clock::now() < next_tick_) return;
    listener_.OnTick();
    next_tick_ = Clock::now() + settings_.tick;
  }

  // Runs one stream to its end. True if it was of use, and not just turned away.
  bool Serve(const Target& target) {
    const absl::StatusOr<TlsKeys> tls = LoadTls(settings_.tls);
    if (!tls.ok()) {
      listener_.OnClosed(absl::UnauthenticatedError(tls.status().message()));
      return false;
    }
    Stream stream;
    stream.channel = Dial(target, *tls, settings_.max_message_bytes);
    stream.call = v1::LighthouseService::NewStub(stream.channel)
                      ->PrepareAsyncSession(&stream.context, &queue_);
    {
      const std::lock_guard lock(mutex_);
      stream_ = &stream;
      stream.start.running = true;
      stream.call->StartCall(&stream.start);
      if (stopping_) Abandon();
    }
    listener_.OnOpening();
    RelocateIfRemote(stream, target);
    int responses = 0;
    for (bool idle = false; !idle;) {
      const auto [operation, ok] = Next();
      if (operation == &stream.read && ok) {
        ++responses;
        listener_.OnResponse(stream.incoming);
        for (const v1::Delivery& delivery : stream.incoming.deliveries()) Watch(stream, delivery);
      }
      const std::lock_guard lock(mutex_);
      operation->running = false;
      stream.writable = ok && (stream.writable || operation == &stream.start);
      if (ok && operation != &stream.write) {
        stream.read.running = true;
        stream.call->Read(&stream.incoming, &stream.read);
      }
      Flush();
      idle = stream.idle();
    }
    stream.scout.reset();
    grpc::Status status;
    stream.call->Finish(&status, &stream.finish);
    Next();
    bool abandoned = false;
    {
      const std::lock_guard lock(mutex_);
      stream_ = nullptr;
      abandoned = stream.abandoned;
    }
    ever_answered_ = ever_answered_ || responses > 0;
    if (stream.superseded) status = {grpc::UNAVAILABLE, "another lighthouse has taken over"};
    if (!abandoned) listener_.OnClosed(Explain(status, target, *tls, responses > 0));
    return responses > 1;
  }

  // A new rank that goes round its sidecar would otherwise keep a data port on loopback.
  void RelocateIfRemote(const Stream& stream, const Target& target) {
    {
      const std::lock_guard lock(mutex_);
      if (stream.hellos.empty()) return;
      const v1::Hello& hello = stream.hellos.begin()->second;
      if (!hello.may_relocate() || hello.relayed() || hello.endpoint().birth() != 0) return;
    }
    const Address local = {.host = LocalHostFor(target.address).value_or("127.0.0.1")};
    if (local.is_local()) return;
    v1::SessionResponse response;
    response.add_deliveries()->mutable_message()->mutable_redirect()->set_relocate_to(local.host);
    listener_.OnResponse(response);
  }

  void Watch(Stream& stream, const v1::Delivery& delivery) {
    if (!stream.welcomed) return NoteAnswer(stream, delivery);
    if (!delivery.message().pulse().lease_lapsed()) return;
    if (stream.scout && !stream.scout->done()) return;
    stream.scout.emplace(settings_, *stream.welcomed, [this, &stream](const std::string& leader) {
      const absl::StatusOr<Address> address = ParseAddress(leader);
      if (!address.ok()) return;
      const std::lock_guard lock(mutex_);
      redirect_ = *address;
      stream.superseded = true;
      stream.context.TryCancel();
    });
  }

  void NoteAnswer(Stream& stream, const v1::Delivery& delivery) {
    const std::lock_guard lock(mutex_);
    for (const uint64_t channel : delivery.channels()) {
      auto hello = stream.hellos.extract(channel);
      if (!hello || !delivery.message().has_welcome()) continue;
      stream.welcomed = std::move(hello.mapped());
      stream.welcomed->set_term(delivery.message().welcome().term());
      stream.hellos.clear();
    }
  }

  absl::Status Explain(const grpc::Status& status, const Target& target, const TlsKeys& tls,
                       bool answered) const {
    // Plain text that has worked once needs no probe, which would only slow a failover.
    if (!answered && (tls.any() || !ever_answered_) && MayBeTls(status.error_message())) {
      absl::Status fault = FindTlsFault(target.address, tls, target.name);
      if (!fault.ok()) return fault;
    }
    std::string why = status.ok() ? "it closed the stream" : status.error_message();
    if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) why = "that is no lighthouse";
    return absl::UnavailableError(absl::StrCat(target.address.ToString(), ": ", why));
  }

  std::pair<Stream::Operation*, bool> Next() {
    void* tag = nullptr;
    bool ok = false;
    do {
      TickIfDue();
    } while (queue_.AsyncNext(&tag, &ok, ToGrpc(next_tick_)) != grpc::CompletionQueue::GOT_EVENT);
    return {static_cast<Stream::Operation*>(tag), ok};
  }

  // These two need the mutex.
  void Flush() {
    if (!stream_->writable || stream_->write.running || stream_->queued.empty()) return;
    stream_->write.running = true;
    stream_->call->Write(stream_->queued.front(), &stream_->write);
    stream_->queued.pop_front();
  }

  void Abandon() {
    if (stream_ == nullptr) return;
    stream_->abandoned = true;
    stream_->context.TryCancel();
  }

  const Settings settings_;
  Listener& listener_;
  grpc::CompletionQueue queue_;
  Time next_tick_;
  bool ever_answered_ = false;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  bool silent_ = false;
  Stream* stream_ = nullptr;
  std::optional<Address> redirect_;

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
