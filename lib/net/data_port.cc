#include "lib/net/data_port.h"

#include <poll.h>

#include <map>
#include <set>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/net/handshake.h"
#include "lib/net/pending_connections.h"
#include "lib/net/resolve.h"
#include "lib/net/tcp.h"
#include "lib/net/wire.h"

namespace lightship::net {
namespace {

// Only connections that have proved the secret count towards these limits, and a rank needs just a
// few for each neighbour.
constexpr size_t kMaxUnclaimed = 4096;
constexpr size_t kMaxConnectionsPerEpoch = 65536;

// The answer to a link test. It fills a jumbo frame, and fits into a fresh socket's buffer.
constexpr size_t kLinkTestBytes = 12 << 10;

// Identifies where a connection comes from: its purpose, and the digest of the peer's name. An
// empty digest stands for any peer.
using Origin = std::pair<Purpose, std::string>;
using Wake = std::shared_ptr<const Descriptor>;

bool SameEpoch(const ConnectionKey& a, const ConnectionKey& b) {
  return std::tie(a.epoch, a.job, a.secret) == std::tie(b.epoch, b.job, b.secret);
}

}  // namespace

class DataPort::Impl {
 public:
  Impl(Address address, Descriptor listener, Descriptor event, PendingLimits limits)
      : address_(std::move(address)),
        pending_(std::move(listener), std::move(event), limits,
                 [this](const Hello& hello, Descriptor& socket) { OnHello(hello, socket); }),
        thread_([this] { base::RunThread("lightship-port", [this] { pending_.Run(); }); }) {}

  ~Impl() {
    pending_.Stop();
    thread_.join();
  }

  const Address& address() const { return address_; }

  void Open(const ConnectionKey& key) {
    const base::MutexLock lock(mutex_);
    if (!open_ || !SameEpoch(*open_, key)) {
      unclaimed_.clear();
      nonces_.clear();
    }
    open_ = key;
    for (const auto& [origin, wakes] : std::exchange(waiting_, {})) SignalAll(wakes);
    pending_.OfferAgain();
  }

  void AnswerLinkTests(const ConnectionKey& key) {
    const base::MutexLock lock(mutex_);
    link_test_ = key;
  }

  std::optional<Connection> Claim(const ConnectionKey& key, const Peer& peer, Wake wake) {
    const bool any = peer.replica.empty();
    const Origin origin(key.purpose, any ? "" : InitiatorDigest(peer.name(), key.flow));
    const base::MutexLock lock(mutex_);
    const auto oldest = unclaimed_.lower_bound(origin);
    if (oldest != unclaimed_.end() && open_ && SameEpoch(*open_, key) &&
        (any ? oldest->first.first == key.purpose : oldest->first == origin)) {
      return std::move(unclaimed_.extract(oldest).mapped());
    }
    if (wake != nullptr) waiting_[origin].insert(std::move(wake));
    return std::nullopt;
  }

  void Forget(const Wake& wake) {
    const base::MutexLock lock(mutex_);
    for (auto& [origin, wakes] : waiting_) wakes.erase(wake);
  }

 private:
  static void SignalAll(const std::set<Wake>& wakes) {
    for (const Wake& wake : wakes) Signal(*wake);
  }

  // Admits or refuses a connection, or leaves it pending if its epoch is not open yet. The reply is
  // sent under the lock, so that a connection in the clear can be claimed as soon as the peer has
  // the reply.
  void OnHello(const Hello& hello, Descriptor& socket) {
    const base::MutexLock lock(mutex_);
    if (hello.purpose == Purpose::kLinkTest) return AnswerLinkTest(hello, std::move(socket));
    if (!open_) return;
    std::optional<Outcome> outcome = CheckHello(hello, *open_);
    if (!outcome) return;
    if (outcome == Outcome::kAdmitted) outcome = Admit(hello.nonce);
    if (outcome != Outcome::kAdmitted) return Refuse(std::move(socket), *outcome);
    // A fresh socket has room for the reply. If it is broken, whoever claims it finds out.
    SendSome(socket, BytesOf(EncodeAdmission(hello, open_->secret))).IgnoreError();
    const Origin origin(hello.purpose, hello.initiator);
    absl::StatusOr<Connection> made =
        Connection::Make(std::move(socket), Connection::Role::kAcceptor, hello, *open_);
    if (!made.ok()) return;
    if (!open_->encrypt) return Hold(origin, *std::move(made));
    pending_.Secure(*std::move(made), [this, origin, key = *open_](Connection secured) {
      const base::MutexLock relock(mutex_);
      if (open_ && SameEpoch(*open_, key)) Hold(origin, std::move(secured));
    });
  }

  void Hold(const Origin& origin, Connection connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    unclaimed_.emplace(origin, std::move(connection));
    for (const Origin& awaited : {origin, Origin(origin.first, "")}) {
      if (const auto waiters = waiting_.extract(awaited)) SignalAll(waiters.mapped());
    }
  }

  // Sends large packets and closes. The end of the stream reaches the peer only after all of them.
  void AnswerLinkTest(const Hello& hello, Descriptor socket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!link_test_) return Refuse(std::move(socket), Outcome::kTryAgain);
    const Outcome outcome = CheckHello(hello, *link_test_).value_or(Outcome::kWrongSecret);
    if (outcome != Outcome::kAdmitted) return Refuse(std::move(socket), outcome);
    // Apart from the rest, the reply gets through a link that loses only large packets.
    SendSome(socket, BytesOf(EncodeAdmission(hello, link_test_->secret))).IgnoreError();
    SendSome(socket, BytesOf(std::string(kLinkTestBytes, '\0'))).IgnoreError();
  }

  Outcome Admit(const std::string& nonce) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (unclaimed_.size() >= kMaxUnclaimed || nonces_.size() >= kMaxConnectionsPerEpoch) {
      return Outcome::kTooManyConnections;
    }
    return nonces_.insert(nonce).second ? Outcome::kAdmitted : Outcome::kReplayed;
  }

  const Address address_;
  base::Mutex mutex_;
  std::optional<ConnectionKey> open_ ABSL_GUARDED_BY(mutex_);
  std::optional<ConnectionKey> link_test_ ABSL_GUARDED_BY(mutex_);
  // The nonces of the connections that were admitted in the open epoch.
  std::set<std::string> nonces_ ABSL_GUARDED_BY(mutex_);
  std::multimap<Origin, Connection> unclaimed_ ABSL_GUARDED_BY(mutex_);
  std::map<Origin, std::set<Wake>> waiting_ ABSL_GUARDED_BY(mutex_);
  PendingConnections pending_;
  std::thread thread_;
};

absl::StatusOr<std::unique_ptr<DataPort>> DataPort::Listen(const Address& address,
                                                           PendingLimits limits) {
  ASSIGN_OR_RETURN(Descriptor listener, ListenTcp(address));
  ASSIGN_OR_RETURN(Address bound, LocalAddress(listener));
  ASSIGN_OR_RETURN(Descriptor event, MakeEvent());
  bound.host = address.host;
  try {
    return std::unique_ptr<DataPort>(new DataPort(
        std::make_unique<Impl>(std::move(bound), std::move(listener), std::move(event), limits)));
  } catch (const std::system_error& error) {
    return base::StatusOfException(error);
  }
}

DataPort::DataPort(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

DataPort::~DataPort() = default;

const Address& DataPort::address() const { return impl_->address(); }

void DataPort::Open(const ConnectionKey& key) { impl_->Open(key); }

void DataPort::AnswerLinkTests(const ConnectionKey& key) { impl_->AnswerLinkTests(key); }

absl::StatusOr<Connection> DataPort::Accept(const ConnectionKey& key, const Peer& peer,
                                            const Cancellation& cancellation) {
  if (cancellation.cancelled()) return cancellation.status();
  ASSIGN_OR_RETURN(Descriptor event, MakeEvent());
  const Wake wake = std::make_shared<const Descriptor>(std::move(event));
  while (true) {
    if (auto claimed = impl_->Claim(key, peer, wake)) return *std::move(claimed);
    if (absl::Status woken = WaitFor(*wake, POLLIN, cancellation); !woken.ok()) {
      impl_->Forget(wake);
      return woken;
    }
    Drain(*wake);
  }
}

std::optional<Connection> DataPort::TryAccept(const ConnectionKey& key, const Peer& peer,
                                              std::shared_ptr<const Descriptor> wake) {
  return impl_->Claim(key, peer, std::move(wake));
}

}  // namespace lightship::net
