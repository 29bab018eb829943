#include "lib/collective/nccl/agreement.h"

#include <xxhash.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lightship::collective {

uint64_t GpuIdentity(const cuda::Gpu& gpu) {
  const char* shares = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  if (shares != nullptr && std::strtol(shares, nullptr, 0) != 0) return 0;
  // NCCL takes ranks that differ in this variable to be on different machines.
  const char* host = std::getenv("NCCL_HOSTID");
  return HistoryAfter(HistoryAfter(0, gpu.uuid()), std::string_view(host == nullptr ? "" : host));
}

uint64_t HistoryAfter(uint64_t history, std::span<const char> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), history) | 1;
}

bool CanKeep(std::span<const NcclStanding> all) {
  return all[0].history != 0 &&
         std::cmp_equal(std::ranges::count(all, all[0].history, &NcclStanding::history),
                        all.size());
}

absl::Status CheckFit(std::span<const NcclStanding> all, int rank) {
  const NcclStanding& own = all[rank];
  if (own.version != all[0].version) {
    return cuda::Final(absl::FailedPreconditionError(absl::StrCat(
        "this rank has NCCL ", cuda::NcclVersionText(static_cast<int>(own.version)),
        " but the group's first has ", cuda::NcclVersionText(static_cast<int>(all[0].version)),
        "; install the same version on all machines")));
  }
  if (own.gpu != 0 && std::ranges::count(all.first(rank), own.gpu, &NcclStanding::gpu) > 0) {
    return cuda::Final(absl::FailedPreconditionError(
        "another rank of the job uses the same GPU, which NCCL does not allow; give each rank a "
        "GPU of its own, or set backend to gloo on all of them"));
  }
  return absl::OkStatus();
}

bool AllFit(std::span<const NcclStanding> all) {
  std::set<uint64_t> gpus;
  return std::ranges::all_of(all, [&](const NcclStanding& each) {
    return each.version == all[0].version && (each.gpu == 0 || gpus.insert(each.gpu).second);
  });
}

}  // namespace lightship::collective
