#include "client/src/state/donor.h"

#include <utility>

#include "lib/base/invariant.h"
#include "lib/base/status_macros.h"

namespace lightship::client {

absl::Status Donor::Offer(const HealRoute& route, uint64_t round,
                          std::shared_ptr<ChunkSource> source) {
  const base::MutexLock lock(mutex_);
  if (closed_) return absl::OkStatus();
  if (chunks_ == nullptr) {
    ASSIGN_OR_RETURN(chunks_, ChunkServer::Start(route, failed_));
    chunks_->SetReducing(reductions_ > 0);
  }
  if (route.nccl != nullptr) route.nccl->BeginServing(round == 0 ? route.awaited_joiners : 0);
  chunks_->Offer(round, std::move(source));
  return absl::OkStatus();
}

absl::Status Donor::Stream(const HealRoute& route, Snapshot snapshot) {
  const base::MutexLock lock(mutex_);
  if (closed_) return absl::OkStatus();
  INVARIANT(stream_ == nullptr);
  auto server = std::make_unique<StreamServer>(*route.port, route.key, route.joiners,
                                               std::move(snapshot), failed_);
  stream_ = std::make_unique<Streaming>(Streaming{route.port, std::move(server)});
  return stream_->server->status();
}

absl::Status Donor::FinishPassingOn(const HealRoute& route) {
  std::shared_ptr<ChunkServer> chunks;
  {
    const base::MutexLock lock(mutex_);
    chunks = chunks_;
  }
  if (chunks == nullptr) return absl::CancelledError("the Manager has been closed");
  absl::Status passed = chunks->AwaitJoiners(route.passes_on, *route.cancellation);
  chunks->Withdraw();
  return passed;
}

void Donor::CountReduction(int change) {
  const base::MutexLock lock(mutex_);
  reductions_ += change;
  if (chunks_ != nullptr) chunks_->SetReducing(reductions_ > 0);
}

void Donor::EndRound() {
  std::unique_ptr<Streaming> stream;
  std::shared_ptr<ChunkServer> chunks;
  {
    const base::MutexLock lock(mutex_);
    stream = std::move(stream_);
    chunks = chunks_;
  }
  if (chunks != nullptr) chunks->Withdraw();
}

void Donor::Stop() {
  // These outlive the lock, since destroying them joins threads.
  std::unique_ptr<Streaming> stream;
  std::shared_ptr<ChunkServer> chunks;
  const base::MutexLock lock(mutex_);
  stream = std::move(stream_);
  chunks = std::move(chunks_);
}

void Donor::Close() {
  {
    const base::MutexLock lock(mutex_);
    closed_ = true;
  }
  Stop();
}

}  // namespace lightship::client
