#include "client/src/state/fetcher.h"

#include <algorithm>
#include <utility>

#include "lib/base/resources.h"

namespace lightship::client {
namespace {

// One connection cannot fill a fast link, and is idle while its next request travels. Each donor
// gets at least two, and more if that makes no more than this many in all.
constexpr size_t kUsualConnections = 4;
// Where the network limits each connection, there may be up to this many.
constexpr size_t kMostConnections = 32;

}  // namespace

Fetcher::Fetcher(HealRoute route)
    : route_(std::move(route)),
      fewest_(std::max(kUsualConnections, 2 * (1 + route_.more_donors.size()))),
      main_(route_.key, route_.donor, *route_.cancellation) {
  if (route_.donor.on_this_machine &&
      std::ranges::all_of(route_.more_donors, &net::Peer::on_this_machine))
    return;
  tuner_.SetMost(static_cast<int>(std::max<size_t>(1, kMostConnections / fewest_)));
}

Fetcher::~Fetcher() {
  std::vector<std::thread> threads;
  {
    const base::MutexLock lock(mutex_);
    stop_.Cancel(absl::AbortedError("the heal is over"));
    changed_.NotifyAll();
    threads = std::move(threads_);
  }
  for (std::thread& thread : threads) thread.join();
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
  const base::MutexLock lock(mutex_);
  latest_ = std::move(transfer);
  StartThreads();
}

void Fetcher::StartThreads() {
  changed_.NotifyAll();
  threads_.reserve(wanted());
  while (threads_.size() < wanted() && !stop_.cancelled()) {
    auto thread =
        base::StartThread("lightship-heal", [this, index = threads_.size()] { Work(index); });
    if (!thread.ok()) return;  // The heal is only slower for that.
    threads_.push_back(*std::move(thread));
  }
}

// A link that fails sits out the rest of that transfer. Its donor's death is the lighthouse's to
// find, and a fault of this rank's own also meets the training thread.
void Fetcher::Work(size_t index) {
  const size_t donor = index % (1 + route_.more_donors.size());
  DonorLink link(route_.key, donor == 0 ? route_.donor : route_.more_donors[donor - 1], stop_);
  for (std::shared_ptr<Transfer> transfer;;) {
    {
      const base::MutexLock lock(mutex_);
      changed_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return stop_.cancelled() || (latest_ != transfer && index < wanted());
      });
      if (stop_.cancelled()) return;
      transfer = latest_;
    }
    bool still_wanted = true;
    const auto go_on = [&] { return still_wanted = AfterBatch(index, link.TakeSample()); };
    transfer->Work(link, stop_, /*main=*/false, route_.key.connect_timeout, go_on).IgnoreError();
    // It comes back to this same transfer if it is wanted again.
    if (!still_wanted) transfer = nullptr;
  }
}

bool Fetcher::AfterBatch(size_t index, net::FlowTuner::Sample sample) {
  const base::MutexLock lock(mutex_);
  const size_t before = wanted();
  // The connections work side by side, so each one's time counts for its share.
  sample.busy /= static_cast<int64_t>(before);
  tuner_.Observe(sample);
  if (wanted() > before) StartThreads();
  return index < wanted();
}

}  // namespace lightship::client
