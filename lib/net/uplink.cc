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
#include "lib/base/resources.h"
#include "lib/net/advertise.h"
#include "lib/net/dial_schedule.h"
#include "lib/net/dialer.h"
#include "lib/net/grpc_time.h"
#include "lib/net/leader_probe.h"
#include "lib/protocol/common/leader_search.h"
#include "lightship/v1/session.grpc.pb.h"

namespace lightship::net {
namespace {

// A batch is closed at this size, so that with its last message it stays within the limit.
constexpr size_t kBatchBytes = 256 << 10;
constexpr size_t kMostQueuedBatches = 256;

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
      : settings_(std::move(settings)),
        listener_(listener),
        server_(settings_.addresses.front()),
        dialer_(settings_.tls, settings_.max_message_bytes, names_),
        leader_(server_),
        search_(settings_.addresses.size()) {}

  ~Impl() {
    Stop();
    if (thread_.joinable()) thread_.join();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Start() {
    thread_ = std::thread([this] { base::RunThread("lightship-link", [this] { Run(); }); });
  }

  void Stop() {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
    Abandon();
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

  std::string local_host() const {
    Address server = server_.address;
    // The name says more than the loopback address that it has led to.
    if (server.is_local() && IsOwnName(server_.name)) server.host = server_.name;
    const Address local = {.host = LocalHostFor(server).value_or("127.0.0.1")};
    return local.is_local() ? "" : local.host;
  }

 private:
  using Candidate = protocol::LeaderSearch::Target;
  using Probe = protocol::LeaderSearch::Probe;

  void Run() {
    next_tick_ = Clock::now() + settings_.tick;
    for (Duration back_off{};;) {
      std::optional<Dialer::Connection> found = Connect(back_off);
      if (!found) return;
      Serve(*std::move(found));
      const base::MutexLock lock(mutex_);
      back_off = search_.OnEnded();
    }
  }

  // Searches for a server that answers, and keeps ticking. Gives nothing if the uplink is stopping.
  std::optional<Dialer::Connection> Connect(Duration back_off) {
    const base::MutexLock lock(mutex_);
    if (stopping_) return std::nullopt;
    std::vector<Target> targets;
    for (const Candidate& candidate : search_.Open()) {
      if (const std::optional<Target> target = Locate(candidate)) targets.push_back(*target);
    }
    const Duration retry_gap = search_.retry_gap();
    {
      const base::MutexUnlock unlock(mutex_);
      dialer_.Begin(std::move(targets), Clock::now() + back_off, retry_gap);
    }
    while (!stopping_) {
      const base::MutexUnlock unlock(mutex_);
      TickIfDue();
      std::optional<absl::StatusOr<Dialer::Connection>> news = dialer_.Poll(next_tick_);
      if (news && news->ok()) return **std::move(news);
      if (news) listener_.OnClosed(news->status());
    }
    return std::nullopt;
  }

  std::optional<Target> Locate(const Candidate& candidate) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (candidate.given.empty()) return Target(settings_.addresses[candidate.address]);
    const absl::StatusOr<Address> address = ParseAddress(candidate.given);
    if (!address.ok()) return std::nullopt;
    if (std::ranges::count(search_.standbys(), candidate.given) == 0) {
      return server_.RedirectedTo(*address);
    }
    // Another machine's loopback address would lead to some other server on this one.
    if (address->is_local() && !leader_.address.is_local()) return std::nullopt;
    return leader_.RedirectedTo(*address);
  }

  std::vector<Target> LocateProbe(const Probe& probe) {
    std::vector<Target> servers;
    const base::MutexLock lock(mutex_);
    const std::optional<Target> target = Locate(probe.target);
    if (!target) return servers;
    const base::MutexUnlock unlock(mutex_);
    names_.Refresh({target->address}, protocol::LeaderSearch::kProbeTimeout,
                   DialSchedule::kHeadStart);
    for (const Address& number : names_.Find(target->address).value_or(std::vector<Address>())) {
      servers.push_back(target->At(number));
    }
    return servers;
  }

  // Resolves the standbys' names now, since DNS may be down by the time that they are needed.
  void NoteStandbys() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    leader_ = server_;
    for (const std::string& standby : search_.standbys()) {
      if (const auto target = Locate({.given = standby}))
        names_.Refresh({target->address}, NameCache::kAnyAge);
    }
  }

  void TickIfDue() {
    if (Clock::now() < next_tick_) return;
    listener_.OnTick();
    next_tick_ = Clock::now() + settings_.tick;
  }

  // Runs one stream to its end.
  void Serve(Dialer::Connection connection) {
    server_ = std::move(connection.target);
    Stream stream;
    stream.channel = std::move(connection.channel);
    stream.call = v1::LighthouseService::NewStub(stream.channel)
                      ->PrepareAsyncSession(&stream.context, &queue_);
    {
      const base::MutexLock lock(mutex_);
      open_ = {.stream = &stream, .start = {.running = true}};
      stream.call->StartCall(&open_.start);
      if (stopping_) Abandon();
    }
    listener_.OnOpening();
    RelocateIfRemote();
    Exchange(stream);
    grpc::Status status;
    Operation finish;
    stream.call->Finish(&status, &finish);
    Next();

    const base::MutexLock lock(mutex_);
    const bool abandoned = std::exchange(open_, {}).abandoned;
    if (search_.superseded()) status = {grpc::UNAVAILABLE, "another lighthouse has taken over"};
    const base::MutexUnlock unlock(mutex_);
    if (abandoned) return;
    listener_.OnClosed(absl::UnavailableError(absl::StrCat(
        server_.ToString(), ": ", status.ok() ? "it closed the stream" : status.error_message())));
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
          const bool was_settled = search_.settled();
          first_probe = search_.OnResponse(stream.incoming);
          if (!stream.incoming.lighthouses().empty()) NoteStandbys();
          const bool settled = search_.settled() && !was_settled;
          const base::MutexUnlock unlock(mutex_);
          listener_.OnResponse(stream.incoming);
          if (settled) dialer_.Reset();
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
      probe.emplace(settings_, *std::move(first_probe), std::bind_front(&Impl::LocateProbe, this),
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
  void RelocateIfRemote() {
    {
      const base::MutexLock lock(mutex_);
      const v1::Hello* hello = search_.unanswered_hello();
      if (hello == nullptr || !hello->may_relocate() || hello->relayed() ||
          hello->endpoint().birth() != 0) {
        return;
      }
    }
    const std::string host = local_host();
    if (host.empty()) return;
    v1::SessionResponse response;
    response.add_deliveries()->mutable_message()->mutable_redirect()->set_relocate_to(host);
    listener_.OnResponse(response);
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
  NameCache names_;
  Target server_;  // That of the latest stream. It changes only between streams.
  // Only the uplink's thread uses these three.
  Dialer dialer_;
  grpc::CompletionQueue queue_;
  Time next_tick_;

  base::Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Target leader_ ABSL_GUARDED_BY(mutex_);  // The server that named the standbys.
  protocol::LeaderSearch search_ ABSL_GUARDED_BY(mutex_);
  OpenStream open_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

Uplink::Uplink(Settings settings, Listener& listener)
    : impl_(std::make_unique<Impl>(std::move(settings), listener)) {}

Uplink::~Uplink() = default;

void Uplink::Start() { impl_->Start(); }
std::string Uplink::local_host() const { return impl_->local_host(); }
void Uplink::Stop() { impl_->Stop(); }
void Uplink::Send(std::vector<v1::RankMessage> messages) { impl_->Send(std::move(messages)); }
void Uplink::Reconnect(const std::string& redirect, bool silent) {
  impl_->Reconnect(redirect, silent);
}

}  // namespace lightship::net
