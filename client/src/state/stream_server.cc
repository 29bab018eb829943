// The donor's side of a heal as one stream.

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "client/src/state/cursor.h"
#include "client/src/state/manifest.h"
#include "client/src/state/stream.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

// This many threads can fill a fast link, and still leave most cores to training.
constexpr size_t kMaxThreads = 4;

// One joiner's transfer. It never blocks, so a thread can take turns among several.
class Upload {
 public:
  Upload(net::Peer joiner, const Regions& regions) : joiner_(std::move(joiner)), cursor_(regions) {}

  const net::Peer& joiner() const { return joiner_; }
  const net::Connection& connection() const { return connection_; }
  void Start(net::Connection connection) { connection_ = std::move(connection); }

  // Sends what the socket will take of the next bytes. Returns true once the kernel has all of
  // them, which it delivers even after the socket is closed.
  absl::StatusOr<bool> Continue() {
    if (!cursor_.done()) {
      ASSIGN_OR_RETURN(const size_t sent, connection_.Send(cursor_.Next()));
      cursor_.Advance(sent);
      return false;
    }
    const std::string trailer = EncodeTrailer(cursor_.checksum());
    ASSIGN_OR_RETURN(const size_t sent,
                     net::SendSome(connection_, net::BytesOf(trailer).subspan(trailer_sent_)));
    trailer_sent_ += sent;
    return trailer_sent_ == trailer.size();
  }

 private:
  net::Peer joiner_;
  net::Connection connection_;  // Invalid until the joiner has called.
  Cursor cursor_;
  size_t trailer_sent_ = 0;
};

}  // namespace

class StreamServer::Impl {
 public:
  Impl(net::DataPort& data_port, net::ConnectionKey key, std::vector<net::Peer> joiners,
       Snapshot snapshot, std::function<void(absl::Status)> failed)
      : data_port_(data_port),
        key_(std::move(key)),
        snapshot_(std::move(snapshot)),
        failed_(std::move(failed)),
        prepared_(Prepare()),
        shares_(std::min(joiners.size(), kMaxThreads)) {
    for (size_t i = 0; i < joiners.size(); ++i) {
      shares_[i % shares_.size()].emplace_back(std::move(joiners[i]), regions_);
    }
  }

  absl::Status Start() {
    threads_.reserve(shares_.size());
    for (std::vector<Upload>& share : shares_) {
      const auto serve = [this, &share] {
        const absl::Status served = base::CatchAsStatus([&] { return Serve(std::move(share)); });
        if (!served.ok()) Report(base::Annotate(served, "cannot serve this rank's state"));
      };
      ASSIGN_OR_RETURN(std::thread thread, base::StartThread("lightship-heal", serve));
      threads_.push_back(std::move(thread));
    }
    return absl::OkStatus();
  }

  ~Impl() {
    stopping_ = true;
    stop_.Cancel(absl::CancelledError("the state server has stopped"));
    for (std::thread& thread : threads_) thread.join();
  }

 private:
  using Wake = std::shared_ptr<const net::Descriptor>;

  absl::Status Prepare() {
    ASSIGN_OR_RETURN(const std::string manifest, EncodeManifest(ManifestOf(snapshot_)));
    preamble_ = EncodeHeader(manifest) + manifest;
    regions_ = {net::WritableBytesOf(preamble_)};
    AppendContents(snapshot_, regions_);
    return absl::OkStatus();
  }

  absl::Status Serve(std::vector<Upload> uploads) {
    RETURN_IF_ERROR(prepared_);
    ASSIGN_OR_RETURN(net::Descriptor event, net::MakeEvent());
    const Wake wake = std::make_shared<const net::Descriptor>(std::move(event));
    AnswerCalls(uploads, wake);
    std::vector<pollfd> fds;
    while (!uploads.empty()) {
      if (stop_.cancelled()) return stop_.status();
      fds.clear();
      for (const Upload& upload : uploads) {
        fds.push_back({upload.connection().socket().get(), POLLOUT, 0});
      }
      fds.push_back({stop_.fd(), POLLIN, 0});
      fds.push_back({wake->get(), POLLIN, 0});
      if (poll(fds.data(), fds.size(), -1) < 0 && errno != EINTR) {
        return net::SystemError("cannot poll", errno);
      }
      // This goes backwards, so that erasing one leaves the rest lined up with `fds`.
      for (auto i = std::ssize(uploads) - 1; i >= 0; --i) {
        if (fds[i].revents != 0 && TakeTurn(uploads[i])) uploads.erase(uploads.begin() + i);
      }
      if (fds.back().revents != 0) AnswerCalls(uploads, wake);
    }
    return absl::OkStatus();
  }

  void AnswerCalls(std::vector<Upload>& uploads, const Wake& wake) {
    net::Drain(*wake);
    for (Upload& upload : uploads) {
      if (upload.connection().valid()) continue;
      if (auto connection = data_port_.TryAccept(key_, upload.joiner(), wake)) {
        upload.Start(*std::move(connection));
      }
    }
  }

  // Advances one upload. Returns true if it has finished or failed.
  bool TakeTurn(Upload& upload) {
    const absl::StatusOr<bool> finished = upload.Continue();
    if (!finished.ok()) Report(net::LinkError(upload.joiner(), finished.status()));
    return finished.value_or(true);
  }

  void Report(absl::Status status) {
    if (!stopping_ && failed_) failed_(std::move(status));
  }

  net::DataPort& data_port_;
  const net::ConnectionKey key_;
  Snapshot snapshot_;
  const std::function<void(absl::Status)> failed_;
  std::string preamble_;
  Regions regions_;
  const absl::Status prepared_;
  std::vector<std::vector<Upload>> shares_;  // The uploads of each thread.
  // Set by the destructor. `stop_` cannot stand in for it, because that starts out cancelled if it
  // could not get a descriptor, and such a failure must be reported.
  std::atomic<bool> stopping_ = false;
  net::Cancellation stop_;
  std::vector<std::thread> threads_;
};

StreamServer::StreamServer(net::DataPort& data_port, net::ConnectionKey key,
                           std::vector<net::Peer> joiners, Snapshot snapshot,
                           std::function<void(absl::Status)> failed)
    : impl_(std::make_unique<Impl>(data_port, std::move(key), std::move(joiners),
                                   std::move(snapshot), std::move(failed))),
      status_(impl_->Start()) {}

StreamServer::~StreamServer() = default;

}  // namespace lightship::client
