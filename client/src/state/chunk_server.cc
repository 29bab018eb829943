#include "client/src/state/chunk_server.h"

#include <poll.h>

#include <string>
#include <utility>

#include "client/src/state/checksum.h"
#include "client/src/state/manifest.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/wire.h"

namespace lightship::client {
namespace {

// A connection beyond these is closed, which leaves its work to the joiner's others.
constexpr size_t kMaxWorkers = 1024;

}  // namespace

// The answer to one request. Each frame is copied out of the state before it is sent, so that a
// slow link never holds the gate, and the checksum is of the very bytes that travel.
class ChunkServer::Reply {
 public:
  Reply(const ChunkServer& server, const net::Connection& connection, uint64_t seed,
        std::string& frame)
      : server_(server), connection_(connection), seed_(seed), frame_(frame) {}

  absl::Status Send(const Request& request, Offered* offered) {
    const bool late = request.early && (server_.nccl_ == nullptr || !server_.nccl_->serves_early());
    if (offered == nullptr || late) return SendEmpty(Frame::Answer::kRoundOver);
    const absl::Status sent = request.ask == Request::Ask::kOutline ? SendOutline(request, *offered)
                                                                    : SendChunks(request, *offered);
    return absl::IsCancelled(sent) ? SendEmpty(Frame::Answer::kRoundOver) : sent;
  }

 private:
  absl::Status SendOutline(const Request& request, Offered& offered) {
    std::vector<std::string> payloads;
    RETURN_IF_ERROR(offered.gate.Pass([&]() -> absl::Status {
      const ChunkSource& source = *offered.source;
      if (source.digest() == request.digest) return absl::OkStatus();
      ASSIGN_OR_RETURN(payloads.emplace_back(), EncodeManifest(ManifestOf(source.outline())));
      std::string& on_gpu = payloads.emplace_back();
      for (const auto& [name, state] : source.outline()) {
        for (const auto& [part, tensor] : state.tensors) on_gpu += GoesByNccl(tensor) ? '\1' : '\0';
      }
      for (const auto& [name, state] : source.outline()) {
        if (!state.metadata.empty()) payloads.push_back(state.metadata);
      }
      return absl::OkStatus();
    }));
    if (payloads.empty()) return SendEmpty(Frame::Answer::kSameOutline);
    for (const std::string& payload : payloads) {
      Begin();
      frame_ += payload;
      RETURN_IF_ERROR(Flush(Frame::Answer::kData));
    }
    return absl::OkStatus();
  }

  absl::Status SendChunks(const Request& request, Offered& offered) {
    const auto digest = [&]() -> absl::StatusOr<uint64_t> { return offered.source->digest(); };
    ASSIGN_OR_RETURN(const uint64_t own, offered.gate.Pass(digest));
    if (request.digest != 0 && request.digest != own) {
      return SendEmpty(Frame::Answer::kOtherOutline);
    }
    if (request.ask == Request::Ask::kBytesByNccl) {
      return offered.gate.Pass([&] { return SendByNccl(request, *offered.source); });
    }
    const bool hashes = request.ask == Request::Ask::kHashes;
    std::span<const Chunk> rest = request.chunks;
    do {
      const std::span some = rest.first(hashes ? rest.size() : ChunksInFrame(rest));
      Begin();
      RETURN_IF_ERROR(offered.gate.Pass([&] { return Add(*offered.source, some, hashes); }));
      RETURN_IF_ERROR(Flush(Frame::Answer::kData));
      rest = rest.subspan(some.size());
    } while (!rest.empty());
    return absl::OkStatus();
  }

  // The state is sent from where it is, so this holds the gate until the GPU is done.
  absl::Status SendByNccl(const Request& request, const ChunkSource& source) {
    RETURN_IF_ERROR(Await(source, request.chunks));
    std::vector<Tensor> runs;
    for (const Chunk& run : Joined(request.chunks)) {
      const std::vector<Tensor> parts = source.Parts(run);
      if (parts.size() != 1 || !GoesByNccl(parts[0])) return SendEmpty(Frame::Answer::kNotByNccl);
      runs.push_back(parts[0]);
    }
    if (runs.empty()) return SendEmpty(Frame::Answer::kNotByNccl);
    const collective::GroupSpec& lane = server_.nccl_->spec();
    if (std::cmp_greater_equal(request.rank, lane.size) ||
        std::cmp_equal(request.rank, lane.rank)) {
      return absl::InvalidArgumentError("there is no such joiner");
    }
    Begin();
    net::AppendNumber(frame_, static_cast<uint32_t>(lane.rank));
    RETURN_IF_ERROR(Add(source, request.chunks, /*hashes=*/true));
    ASSIGN_OR_RETURN(const bool sent,
                     server_.nccl_->Send(runs, static_cast<int>(request.rank), request.urgent,
                                         [&] { return Flush(Frame::Answer::kData); }));
    return sent ? absl::OkStatus() : absl::CancelledError("the round's collectives have begun");
  }

  bool GoesByNccl(const Tensor& tensor) const {
    return server_.nccl_ != nullptr && server_.nccl_->can_send_from(tensor.device());
  }

  static absl::Status Await(const ChunkSource& source, std::span<const Chunk> chunks) {
    for (const Chunk& chunk : chunks) {
      if (!source.Has(chunk)) return absl::InvalidArgumentError("there is no such chunk");
      if (!source.Await(chunk)) return absl::CancelledError("the chunk will not arrive");
    }
    return absl::OkStatus();
  }

  absl::Status Add(const ChunkSource& source, std::span<const Chunk> chunks, bool hashes) {
    RETURN_IF_ERROR(Await(source, chunks));
    absl::Status read;
    if (hashes) {
      const absl::StatusOr<std::vector<uint64_t>> values = source.Hashes(chunks);
      for (size_t i = 0; values.ok() && i < chunks.size(); ++i) {
        net::AppendNumber(frame_, (*values)[i]);
      }
      read = values.status();
    }
    for (size_t i = 0; !hashes && read.ok() && i < chunks.size(); ++i) {
      read = source.Read(chunks[i], [&](std::span<const std::byte> part) {
        frame_.append(reinterpret_cast<const char*>(part.data()), part.size());
      });
    }
    if (!read.ok()) read = absl::ResourceExhaustedError(read.message());
    return read;
  }

  void Begin() { frame_.assign(kFrameHeaderBytes, '\0'); }

  absl::Status Flush(Frame::Answer answer) {
    const std::span payload = net::BytesOf(frame_).subspan(kFrameHeaderBytes);
    frame_.replace(0, kFrameHeaderBytes, EncodeFrame(FrameFor(answer, payload, seed_)));
    return net::SendAll(connection_, net::BytesOf(frame_), server_.stop_);
  }

  absl::Status SendEmpty(Frame::Answer answer) {
    Begin();
    return Flush(answer);
  }

  const ChunkServer& server_;
  const net::Connection& connection_;
  const uint64_t seed_;
  std::string& frame_;
};

absl::StatusOr<std::unique_ptr<ChunkServer>> ChunkServer::Start(
    const HealRoute& route, std::function<void(absl::Status)> failed) {
  std::unique_ptr<ChunkServer> server(new ChunkServer(route, std::move(failed)));
  RETURN_IF_ERROR(server->stop_.status());
  ASSIGN_OR_RETURN(server->joiner_done_, net::MakeEvent());
  ASSIGN_OR_RETURN(server->acceptor_, base::StartThread("lightship-heal", [self = server.get()] {
                     const absl::Status why =
                         base::CatchAsStatus([&] { return self->AcceptAll(); });
                     if (self->stop_.cancelled()) return;
                     self->failed_(base::Annotate(why, "cannot serve this rank's state"));
                   }));
  return server;
}

ChunkServer::ChunkServer(const HealRoute& route, std::function<void(absl::Status)> failed)
    : port_(route.port), key_(route.key), nccl_(route.nccl), failed_(std::move(failed)) {}

ChunkServer::~ChunkServer() {
  stop_.Cancel(absl::AbortedError("the server has stopped"));
  {
    const base::MutexLock lock(mutex_);
    stopping_ = true;
    changed_.NotifyAll();
  }
  Withdraw();
  if (acceptor_.joinable()) acceptor_.join();
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

void ChunkServer::Offer(uint64_t round, std::shared_ptr<ChunkSource> source) {
  Withdraw();
  auto offered = std::make_shared<Offered>();
  offered->round = round;
  offered->source = std::move(source);
  const base::MutexLock lock(mutex_);
  offered_ = std::move(offered);
  next_round_ = round + 1;
  changed_.NotifyAll();
}

void ChunkServer::Withdraw() {
  std::shared_ptr<Offered> offered;
  {
    const base::MutexLock lock(mutex_);
    offered = std::exchange(offered_, nullptr);
    changed_.NotifyAll();
  }
  if (offered == nullptr) return;
  offered->source->Interrupt();
  offered->gate.Close();
  offered->source.reset();
}

absl::Status ChunkServer::AwaitJoiners(uint32_t count, const net::Cancellation& cancellation) {
  for (; joiners_done_ < count; net::Drain(joiner_done_)) {
    RETURN_IF_ERROR(net::WaitFor(joiner_done_, POLLIN, cancellation));
  }
  return absl::OkStatus();
}

void ChunkServer::SetReducing(bool reducing) {
  const base::MutexLock lock(mutex_);
  if (std::exchange(reducing_, reducing) && !reducing) changed_.NotifyAll();
}

absl::Status ChunkServer::AcceptAll() {
  for (;;) {
    ASSIGN_OR_RETURN(net::Connection accepted, port_->Accept(key_, net::kAnyPeer, stop_));
    workers_.remove_if([](Worker& worker) {
      if (worker.done) worker.thread.join();
      return !worker.thread.joinable();
    });
    if (workers_.size() >= kMaxWorkers) continue;
    Worker& worker = workers_.emplace_back();
    const auto connection = std::make_shared<net::Connection>(std::move(accepted));
    ASSIGN_OR_RETURN(
        worker.thread, base::StartThread("lightship-heal", [this, connection, &worker] {
          const absl::Status why = base::CatchAsStatus([&] { return AnswerAll(*connection); });
          if (absl::IsResourceExhausted(why) && !stop_.cancelled()) {
            failed_(base::Annotate(why, "cannot serve this rank's state"));
          }
          *connection = {};
          worker.done = true;
        }));
  }
}

// Returns why it has stopped. ResourceExhausted stands for any fault of this rank's own.
absl::Status ChunkServer::AnswerAll(const net::Connection& connection) {
  std::string frame;
  for (std::string bytes;;) {
    bytes.resize(kRequestHeaderBytes);
    RETURN_IF_ERROR(net::ReceiveAll(connection, net::WritableBytesOf(bytes), stop_));
    ASSIGN_OR_RETURN(const size_t rest, RestOfRequest(bytes));
    bytes.resize(kRequestHeaderBytes + rest);
    RETURN_IF_ERROR(net::ReceiveAll(connection, net::WritableBytesOf(bytes).last(rest), stop_));
    ASSIGN_OR_RETURN(const Request request, DecodeRequest(bytes));
    if (request.ask == Request::Ask::kNothing) {
      if (nccl_ != nullptr) nccl_->NoteJoinerDone();
      ++joiners_done_;
      net::Signal(joiner_done_);
      return absl::OkStatus();
    }
    const std::shared_ptr<Offered> offered = AwaitOffer(request);
    RETURN_IF_ERROR(stop_.status());
    RETURN_IF_ERROR(Reply(*this, connection, ChecksumOf(net::BytesOf(bytes)), frame)
                        .Send(request, offered.get()));
  }
}

std::shared_ptr<ChunkServer::Offered> ChunkServer::AwaitOffer(const Request& request) {
  const base::MutexLock lock(mutex_);
  const auto on_offer = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return offered_ != nullptr && offered_->round == request.round;
  };
  changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stopping_ || (on_offer() ? request.urgent || request.early || !reducing_
                                    : request.round < next_round_);
  });
  return on_offer() ? offered_ : nullptr;
}

}  // namespace lightship::client
