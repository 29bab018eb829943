#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lib/collective/cuda/abi.h"

// The table through which every call to CUDA and NCCL goes. Both are loaded at run time, so one
// build serves machines with and without them. All of this is thread-safe.
namespace lightship::collective::cuda {

template <typename Signature>
struct Function {
  const char* name;
  Signature* call = nullptr;
};

#define LIGHTSHIP_TABLE_ENTRY(field, symbol, suffix, ...) \
  Function<__VA_ARGS__> field{#symbol suffix};
struct Driver {
  LIGHTSHIP_DRIVER_FUNCTIONS(LIGHTSHIP_TABLE_ENTRY)
};
struct Nccl {
  LIGHTSHIP_NCCL_FUNCTIONS(LIGHTSHIP_TABLE_ENTRY)
  int version = 0;
};
#undef LIGHTSHIP_TABLE_ENTRY

// Each loads its library, unless an earlier call has. A copy that the process already has, such as
// PyTorch's, is the one used. FailedPrecondition has the remedy.
absl::StatusOr<const Driver*> LoadDriver();
absl::StatusOr<const Nccl*> LoadNccl();

// Has LoadNccl try this file before it asks the loader, for a copy that the loader cannot find.
void SuggestNccl(std::string path);

// Such as "2.28.9".
std::string NcclVersionText(int version);

// ResourceExhausted if memory ran out. Any other error may have ruined the context, and is final.
absl::Status StatusOf(const Driver& driver, const char* call, Result result);

// Marks an error that no retry in this process can mend. The rank then leaves its job.
absl::Status Final(absl::Status status);
bool IsFinal(const absl::Status& status);

}  // namespace lightship::collective::cuda
