#include "client/src/state/transfer.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "lib/base/status_macros.h"
#include "lib/base/wait_hook.h"
#include "lib/collective/memory.h"

namespace lightship::client {
namespace {

// Chunks that differ nearly always do so in their first bytes. Comparing those first spares both
// sides a pass over state that has to be fetched anyway.
constexpr uint32_t kProbeBytes = 128;
// While all is equal, the batches to compare grow up to this size.
constexpr size_t kLargestComparison = 16 << 20;
// The batches that go by NCCL. A rolling heal's are smaller, since gradients may wait behind one.
constexpr size_t kUrgentNcclBatch = kMaxChunksPerRequest * kMaxChunkBytes;
constexpr size_t kEarlyNcclBatch = kUrgentNcclBatch / 2;
// A cancellation cannot wake a thread that waits for the others' batches, so it looks this often.
constexpr Duration kLookInterval = std::chrono::milliseconds(5);

void Count(std::atomic<uint64_t>* counter, uint64_t bytes) {
  if (counter != nullptr) *counter += bytes;
}

}  // namespace

Transfer::Transfer(std::shared_ptr<Arrival> arrival, std::vector<Unit> units, Sweep::Place from,
                   Terms terms)
    : terms_(terms),
      digest_(arrival->digest()),
      arrival_(std::move(arrival)),
      sweep_(std::move(units), from) {}

absl::Status Transfer::Work(DonorLink& link, const net::Cancellation& cancellation, bool main,
                            Duration patience, const std::function<bool()>& go_on) {
  Request request = {.ask = Request::Ask::kHashes,
                     .urgent = terms_.urgent,
                     .round = terms_.round,
                     .digest = main ? 0 : digest_};
  // A donor that is not ready yet should hold no batch up.
  link.SetPatience(std::nullopt);
  if (!main) RETURN_IF_ERROR(AreEqual(link, request).status());
  if (!main && terms_.urgent) link.SetPatience(patience);

  size_t equal_run = 0;  // The size of the last batch, if all of it was equal.
  for (;;) {
    const size_t compare_bytes = std::clamp(4 * equal_run, link.budget(), kLargestComparison);
    ASSIGN_OR_RETURN(std::optional<Sweep::Batch> batch,
                     AwaitBatch(compare_bytes, link.budget(), cancellation));
    if (!batch) return absl::OkStatus();
    request.chunks = batch->chunks;
    absl::StatusOr<Chunks> differing = Chunks();
    if (!batch->differs) {
      differing = Compare(link, request, /*probe=*/equal_run == 0);
      equal_run = differing.ok() && differing->empty() ? SizeOf(batch->chunks) : 0;
    } else if (absl::Status fetched = Fetch(link, request, batch->chunks); !fetched.ok()) {
      differing = std::move(fetched);
    }
    if (differing.ok() && terms_.only_compare) {
      Count(terms_.done, SizeOf(batch->chunks));
      differing_bytes_ += SizeOf(std::exchange(*differing, {}));
    }
    RETURN_IF_ERROR(Return(*std::move(batch), std::move(differing)));
    if (go_on && !go_on()) return absl::OkStatus();
  }
}

absl::Status Transfer::WorkByNccl(DonorLink& link, const net::Cancellation& cancellation,
                                  collective::NcclGroup& nccl, Duration patience) {
  Request request = {.ask = Request::Ask::kHashes,
                     .urgent = terms_.urgent,
                     .early = !terms_.urgent,
                     .round = terms_.round};
  link.SetPatience(std::nullopt);
  const size_t bytes = terms_.urgent ? kUrgentNcclBatch : kEarlyNcclBatch;
  for (;;) {
    ASSIGN_OR_RETURN(std::optional<Sweep::Batch> batch, AwaitBatch(bytes, bytes, cancellation));
    if (!batch) return absl::OkStatus();
    request.chunks = batch->chunks;
    absl::StatusOr<Chunks> differing = Chunks();
    if (!batch->differs) {
      differing = Compare(link, request, /*probe=*/false);
    } else if (!nccl.AwaitReady(patience)) {
      return Return(*std::move(batch), std::move(request.chunks));
    } else if (absl::Status got = FetchByNccl(link, request, nccl, batch->chunks); !got.ok()) {
      differing = std::move(got);
    }
    RETURN_IF_ERROR(Return(*std::move(batch), std::move(differing)));
  }
}

absl::Status Transfer::Return(Sweep::Batch batch, absl::StatusOr<Chunks> differing) {
  const base::MutexLock lock(mutex_);
  changed_.NotifyAll();
  if (!differing.ok()) {
    sweep_.GiveBack(std::move(batch));
    return differing.status();
  }
  sweep_.Finish(batch, *std::move(differing));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Sweep::Batch>> Transfer::AwaitBatch(
    size_t compare_bytes, size_t fetch_bytes, const net::Cancellation& cancellation) {
  for (std::optional<Sweep::Batch> batch;; base::WaitHook::Poll()) {
    RETURN_IF_ERROR(cancellation.status());
    const base::MutexLock lock(mutex_);
    const auto ready = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return stopped_ || sweep_.done() || (batch = sweep_.Take(compare_bytes, fetch_bytes));
    };
    if (changed_.WaitUntil(mutex_, Clock::now() + kLookInterval, ready)) return batch;
  }
}

// Keeps the request's chunks that are equal, and returns the rest in order.
absl::StatusOr<Chunks> Transfer::Compare(DonorLink& link, Request request, bool probe) {
  const Chunks chunks = std::exchange(request.chunks, {});
  std::vector<size_t> in_doubt;
  RETURN_IF_ERROR(gate_.Pass([&] {
    for (size_t i = 0; i < chunks.size(); ++i) {
      if (arrival_->HasBytes(chunks[i])) in_doubt.push_back(i);
    }
    return absl::OkStatus();
  }));
  std::vector<bool> equal(chunks.size());
  for (; !in_doubt.empty(); probe = false) {
    request.chunks.clear();
    for (const size_t i : in_doubt) {
      Chunk& part = request.chunks.emplace_back(chunks[i]);
      if (probe && part.bytes > kBlockBytes) part.bytes = kProbeBytes;
    }
    ASSIGN_OR_RETURN(const std::vector<bool> same, AreEqual(link, request));
    const std::vector<size_t> asked = std::exchange(in_doubt, {});
    for (size_t k = 0; k < asked.size(); ++k) {
      const bool whole = request.chunks[k] == chunks[asked[k]];
      equal[asked[k]] = same[k] && whole;
      if (same[k] && !whole) in_doubt.push_back(asked[k]);
    }
  }
  Chunks differing;
  Chunks kept;
  for (size_t i = 0; i < chunks.size(); ++i) (equal[i] ? kept : differing).push_back(chunks[i]);
  if (terms_.only_compare) return differing;
  for (const Chunk& run : Joined(kept)) {
    RETURN_IF_ERROR(gate_.Pass([&] {
      Count(terms_.done, run.bytes);
      return arrival_->Keep(run);
    }));
  }
  return differing;
}

absl::StatusOr<std::vector<bool>> Transfer::AreEqual(DonorLink& link, const Request& request) {
  std::vector<uint64_t> ours;
  const auto hash_ours = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(ours, gate_.Pass([&] { return arrival_->Hashes(request.chunks); }));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const std::vector<uint64_t> theirs, link.FetchHashes(request, hash_ours));
  std::vector<bool> equal(ours.size());
  for (size_t i = 0; i < ours.size(); ++i) equal[i] = ours[i] == theirs[i];
  return equal;
}

// Takes each chunk that arrives out of `missing`.
absl::Status Transfer::Fetch(DonorLink& link, Request request, Chunks& missing) {
  request.ask = Request::Ask::kBytes;
  ptrdiff_t arrived = 0;
  absl::Status fetched = link.FetchBytes(request, [&](const Chunk& chunk, auto bytes) {
    Count(terms_.received, chunk.bytes);
    return gate_.Pass([&]() -> absl::Status {
      RETURN_IF_ERROR(arrival_->Write(chunk, bytes));
      ++arrived;
      differing_bytes_ += chunk.bytes;
      Count(terms_.done, chunk.bytes);
      return absl::OkStatus();
    });
  });
  missing.erase(missing.begin(), missing.begin() + arrived);
  return fetched;
}

// As Fetch, which gets what cannot go from GPU to GPU. The training thread calls it, so nobody
// waits at the gate meanwhile.
absl::Status Transfer::FetchByNccl(DonorLink& link, Request request, collective::NcclGroup& nccl,
                                   Chunks& missing) {
  RETURN_IF_ERROR(gate_.Pass([&]() -> absl::Status {
    const base::WaitHook none(nullptr);  // A signal handler might close the gate.
    const auto on_gpu = [&](const Chunk& chunk) {
      return collective::OnGpu(arrival_->Destination(chunk));
    };
    std::erase_if(request.chunks, std::not_fn(on_gpu));
    if (request.chunks.empty()) return absl::OkStatus();
    std::ranges::sort(request.chunks, {}, [](const Chunk& chunk) {
      return std::tuple(chunk.state, chunk.tensor, chunk.offset);
    });
    ASSIGN_OR_RETURN(const bool arrived, link.FetchByNccl(request, nccl, [&](const Chunk& chunk) {
      return arrival_->Destination(chunk);
    }));
    if (!arrived) return absl::OkStatus();
    for (const Chunk& run : Joined(request.chunks)) arrival_->NoteWritten(run);
    const uint64_t bytes = SizeOf(request.chunks);
    differing_bytes_ += bytes;
    Count(terms_.received, bytes);
    Count(terms_.done, bytes);
    std::erase_if(missing, on_gpu);
    return absl::OkStatus();
  }));
  request.chunks = missing;
  return missing.empty() ? absl::OkStatus() : Fetch(link, std::move(request), missing);
}

bool Transfer::complete() {
  const base::MutexLock lock(mutex_);
  return sweep_.done();
}

Transfer::Result Transfer::Stop() {
  gate_.Close();
  const base::MutexLock lock(mutex_);
  arrival_.reset();
  stopped_ = true;
  changed_.NotifyAll();
  const Sweep::Place place = sweep_.finished_up_to();
  return {sweep_.done(), place, sweep_.BytesBefore(place), sweep_.total_bytes(), differing_bytes_};
}

}  // namespace lightship::client
