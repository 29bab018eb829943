#include "client/src/state/joiner.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/src/state/gpu_state.h"
#include "client/src/state/room.h"
#include "client/src/state/stream.h"
#include "lib/base/status_macros.h"

namespace lightship::client {
namespace {

using Kind = HealResult::Kind;
using Scope = Arrival::Scope;
using Use = StateRegistry::Use;

// Less than this is worth neither more connections nor a look at the free memory.
constexpr uint64_t kSmallStateBytes = 512 << 10;
// After this many heals in a row have failed by NCCL, the next takes the data port.
constexpr int kMostNcclFailures = 2;

std::vector<Strand> OnGpu(const Arrival& arrival, std::vector<Strand> strands) {
  std::erase_if(strands, [&](const Strand& strand) { return !arrival.OnGpu(strand); });
  return strands;
}

HealResult Failed(absl::Status why) {
  return {absl::IsResourceExhausted(why) ? Kind::kCannotInstall : Kind::kTransferFailed,
          std::move(why)};
}

HealResult Installed(absl::Status result) {
  return {result.ok() ? Kind::kDone : Kind::kCannotInstall, std::move(result)};
}

}  // namespace

HealResult Joiner::FetchStream(const HealRoute& route) {
  Forget();
  done_ = total_ = 0;
  const absl::StatusOr<Snapshot> snapshot =
      FetchSnapshot(route.key, route.donor, *route.cancellation, received_);
  return snapshot.ok() ? Installed(registry_.Install(*snapshot)) : Failed(snapshot.status());
}

HealResult Joiner::Fetch(const HealRoute& route, bool in_place, Donor& own_donor) {
  done_ = total_ = 0;
  fetcher_.emplace(route);
  const absl::Cleanup disconnect = [this] { fetcher_.reset(); };
  absl::StatusOr<SavedState> own = registry_.Save(Use::kReceive);
  if (!own.ok()) return Installed(own.status());
  const std::optional<Device> gpu = GpuFor(*own, route);
  absl::StatusOr<std::optional<Snapshot>> outline = fetcher_->FetchOutline(0, /*known=*/0, gpu);
  if (!outline.ok()) return Failed(outline.status());
  if (!*outline) return Failed(absl::DataLossError("the donor sent no outline"));
  if (absl::Status fits = registry_.CheckFit(**outline); !fits.ok()) return Installed(fits);

  const bool by_nccl = gpu && HasGpuTensor(**outline);
  // Only a staged copy says which chunks have come, and so can be passed on.
  in_place = in_place && route.passes_on == 0;
  const absl::Status fetched = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(unfinished_,
                     Arrival::Prepare(**std::move(outline), *std::move(own),
                                      in_place ? Arrival::Way::kInPlace : Arrival::Way::kStaged,
                                      std::exchange(unfinished_, nullptr)));
    std::vector<Strand> per_replica = unfinished_->Strands(Scope::kPerReplica);
    std::vector<Strand> replicated = unfinished_->Strands(Scope::kReplicated);
    std::vector<Strand> sharing = unfinished_->Strands(Scope::kSharingMemory);
    total_ = TotalOf(per_replica) + TotalOf(replicated) + TotalOf(sharing);
    RETURN_IF_ERROR(CheckRoomFor(unfinished_));
    if (route.passes_on > 0) RETURN_IF_ERROR(own_donor.Offer(route, 0, unfinished_));
    done_ = 0;
    const Transfer::Terms terms = {.received = &received_, .done = &done_};
    RETURN_IF_ERROR(Complete(unfinished_, std::move(per_replica), terms, false).status());
    if (by_nccl) RETURN_IF_ERROR(CompleteOnGpu(unfinished_, replicated, terms));
    RETURN_IF_ERROR(Complete(unfinished_, std::move(replicated), terms, true).status());
    RETURN_IF_ERROR(Complete(unfinished_, std::move(sharing), terms, true).status());
    RETURN_IF_ERROR(fetcher_->SayDone());
    // The load callbacks may change what they are given, so they wait until nobody reads it.
    return route.passes_on > 0 ? own_donor.FinishPassingOn(route) : absl::OkStatus();
  }();
  if (!fetched.ok()) return Failed(fetched);
  nccl_failures_ = 0;
  const std::shared_ptr<Arrival> arrival = std::exchange(unfinished_, nullptr);
  HealResult result = Installed(arrival->Install(registry_, Arrival::Occasion::kWhole));
  if (in_place) result.differed = arrival->Written();
  return result;
}

std::optional<Device> Joiner::GpuFor(const SavedState& own, const HealRoute& route) const {
  const std::optional<Device> gpu = StartNcclFor(own.snapshot, route);
  return nccl_failures_ < kMostNcclFailures ? gpu : std::nullopt;
}

// Fetches the strands whose bytes go to the GPU, and takes them out of the list.
absl::Status Joiner::CompleteOnGpu(const std::shared_ptr<Arrival>& arrival,
                                   std::vector<Strand>& strands, Transfer::Terms terms) {
  const auto transfer = std::make_shared<Transfer>(arrival, UnitsApart(OnGpu(*arrival, strands)),
                                                   Sweep::Place(), terms);
  const absl::Cleanup stop = [&] { transfer->Stop(); };
  std::erase_if(strands, [&](const Strand& strand) { return arrival->OnGpu(strand); });
  absl::Status worked = fetcher_->WorkByNccl(*transfer);
  if (!worked.ok()) ++nccl_failures_;
  if (!worked.ok() || transfer->complete()) return worked;
  return fetcher_->Complete(transfer, /*from_all=*/true);
}

// If there is no room for the case that all differs, this first finds out how much does.
absl::Status Joiner::CheckRoomFor(const std::shared_ptr<Arrival>& arrival) {
  const uint64_t certain = arrival->CertainNeed();
  std::vector<Strand> maybe = arrival->StagedWhereDifferent();
  const uint64_t most = certain + TotalOf(maybe);
  if (most < kSmallStateBytes) return absl::OkStatus();
  const Room room = FindRoom();
  if (most <= room.bytes) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRoom(certain, room));
  ASSIGN_OR_RETURN(
      const Transfer::Result compared,
      Complete(arrival, std::move(maybe), {.only_compare = true, .done = &done_}, true));
  return CheckRoom(certain + compared.differing_bytes, room);
}

absl::StatusOr<Transfer::Result> Joiner::Complete(const std::shared_ptr<Arrival>& arrival,
                                                  std::vector<Strand> strands,
                                                  Transfer::Terms terms, bool replicated) {
  const bool from_all = replicated && TotalOf(strands) >= kSmallStateBytes;
  const auto transfer =
      std::make_shared<Transfer>(arrival, UnitsApart(std::move(strands)), Sweep::Place(), terms);
  const absl::Cleanup stop = [&] { transfer->Stop(); };
  RETURN_IF_ERROR(fetcher_->Complete(transfer, from_all));
  return transfer->Stop();
}

HealResult Joiner::Roll(const HealRoute& route, uint64_t round, bool afresh) {
  Forget();
  if (afresh) {
    catch_up_ = {};
    cannot_align_ = false;
    lacks_per_replica_ = true;
  }
  afresh = lacks_per_replica_;  // An earlier first round may have failed.
  in_rolling_round_ = true;
  if (catch_up_.caught_up()) return {};
  if (!fetcher_) fetcher_.emplace(route);
  absl::StatusOr<SavedState> own = registry_.Save(Use::kReceive);
  if (!own.ok()) return Installed(own.status());
  const std::optional<Device> gpu = GpuFor(*own, route);
  absl::StatusOr<std::optional<Snapshot>> outline =
      fetcher_->FetchOutline(round, afresh ? 0 : OutlineDigest(own->snapshot, own->traits), gpu);
  if (outline.ok() && *outline) donor_has_gpu_ = HasGpuTensor(**outline);
  // Only the first round cannot do without its donor, whose per-replica state the loop may need.
  if (!outline.ok()) return afresh ? Failed(outline.status()) : HealResult();
  if (*outline) {
    if (absl::Status fits = registry_.CheckFit(**outline, afresh); !fits.ok()) {
      return Installed(fits);
    }
  }
  if (*outline && !cannot_align_) {
    HealResult aligned = Align(**outline, *std::move(own), afresh);
    if (aligned.kind != Kind::kDone) return aligned;
    lacks_per_replica_ = false;
    own = registry_.Save(Use::kReceive);
    if (!own.ok()) return Installed(own.status());
    cannot_align_ =
        OutlineDigest(own->snapshot, own->traits) != OutlineDigest(**outline, own->traits);
  }

  Snapshot theirs = *outline ? **std::move(outline) : own->snapshot;
  auto arrival =
      std::make_shared<Arrival>(std::move(theirs), *std::move(own), Arrival::Way::kOnlyInPlace);
  std::vector<Strand> strands = arrival->Strands(Scope::kReplicated);
  total_ = TotalOf(strands);
  done_ = catch_up_.done_bytes();
  const Transfer::Terms terms = {.round = round,
                                 .urgent = false,
                                 .received = &received_,
                                 .done = catch_up_.in_first_sweep() ? &done_ : nullptr};
  const bool by_nccl = gpu && donor_has_gpu_ && 2 * TotalOf(OnGpu(*arrival, strands)) >= total_;
  const auto transfer = std::make_shared<Transfer>(
      std::move(arrival), UnitsAsUpdated(std::move(strands)), catch_up_.place(), terms);
  {
    const base::MutexLock lock(mutex_);
    if (closed_) return {};
    background_ = transfer;
  }
  // What is left, for whatever reason, goes over the data port.
  if (by_nccl) fetcher_->WorkByNccl(*transfer).IgnoreError();
  fetcher_->Begin(transfer);
  return {};
}

// Loads the donor's metadata, and so makes the tensors that this rank lacks, as an optimizer that
// has not stepped does. They start as zeros.
HealResult Joiner::Align(const Snapshot& outline, SavedState own, bool afresh) {
  const absl::StatusOr<std::shared_ptr<Arrival>> arrival =
      Arrival::Prepare(outline, std::move(own), Arrival::Way::kInPlace, nullptr);
  absl::Status ready = arrival.status();
  if (ready.ok()) ready = CheckRoomFor(*arrival);
  if (ready.ok() && afresh) {
    ready = Complete(*arrival, (*arrival)->Strands(Scope::kPerReplica), {.received = &received_},
                     /*replicated=*/false)
                .status();
  }
  if (!ready.ok()) return Failed(ready);
  return Installed((*arrival)->Install(
      registry_, afresh ? Arrival::Occasion::kFirstRound : Arrival::Occasion::kLaterRound));
}

bool Joiner::EndRound() {
  if (!std::exchange(in_rolling_round_, false)) return false;
  const base::MutexLock lock(mutex_);
  const std::shared_ptr<Transfer> transfer = std::exchange(background_, nullptr);
  if (!catch_up_.caught_up()) catch_up_.OnRound(transfer ? transfer->Stop() : Transfer::Result());
  return catch_up_.caught_up();
}

bool Joiner::EndRoundIfComplete() {
  if (const base::MutexLock lock(mutex_); background_ == nullptr || !background_->complete()) {
    return false;
  }
  return EndRound();
}

void Joiner::Close() {
  const base::MutexLock lock(mutex_);
  closed_ = true;
  if (background_ != nullptr) background_->Stop();
}

}  // namespace lightship::client
