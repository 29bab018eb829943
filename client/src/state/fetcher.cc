#include "client/src/state/fetcher.h"

#include <algorithm>
#include <utility>

#include "lib/base/resources.h"

namespace lightship::client {
namespace {

// One connection cannot fill a fast link, and is idle while its next request travels. Each donor
// gets at least two, and more if that makes no more than this many in all.
constexpr size_t kUsualConnections = 4;

}  // namespace

Fetcher::Fetcher(HealRoute route)
    : route_(std::move(route)), main_(route_.key, route_.donor, *route_.cancellation) {}

Fetcher::~Fetcher() {
  {
    const base::MutexLock lock(mutex_);
    stop_.Cancel(absl::AbortedError("the heal is over"));
    changed_.NotifyAll();
  }
  for (std::thread& thread : threads_) thread.join();
}

absl::StatusOr<std::optional<Snapshot>> Fetcher::FetchOutline(uint64_t round, uint64_t known,
                                                              std::optional<Device> gpu) {
  return main_.FetchOutline({.round = round, .digest = known}, gpu);
}

absl::Status Fetcher::WorkByNccl(Transfer& transfer) {
  return transfer.WorkByNccl(main_, *route_.cancellation, *route_.nccl, route_.nccl_patience);
}

absl::Status Fetcher::Complete(const std::shared_ptr<Transfer>& transfer, bool from_all) {
  if (from_all) Begin(transfer);
  return transfer->Work(main_, *route_.cancellation, /*main=*/true, {});
}

void Fetcher::Begin(std::shared_ptr<Transfer> transfer) {
  {
    const base::MutexLock lock(mutex_);
    latest_ = std::move(transfer);
    changed_.NotifyAll();
  }
  if (!threads_.empty()) return;
  std::vector<const net::Peer*> donors = {&route_.donor};
  for (const net::Peer& donor : route_.more_donors) donors.push_back(&donor);
  const size_t count = std::max(kUsualConnections, 2 * donors.size());
  threads_.reserve(count);
  while (threads_.size() < count) {
    const net::Peer* donor = donors[threads_.size() % donors.size()];
    auto thread = base::StartThread("lightship-heal", [this, donor] { Work(*donor); });
    if (!thread.ok()) return;  // The heal is only slower for that.
    threads_.push_back(*std::move(thread));
  }
}

// A link that fails sits out the rest of that transfer. Its donor's death is the lighthouse's to
// find, and a fault of this rank's own also meets the training thread.
void Fetcher::Work(const net::Peer& donor) {
  DonorLink link(route_.key, donor, stop_);
  for (std::shared_ptr<Transfer> transfer;;) {
    {
      const base::MutexLock lock(mutex_);
      changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return stop_.cancelled() || latest_ != transfer;
      });
      if (stop_.cancelled()) return;
      transfer = latest_;
    }
    transfer->Work(link, stop_, /*main=*/false, route_.key.connect_timeout).IgnoreError();
  }
}

}  // namespace lightship::client
