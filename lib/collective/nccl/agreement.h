#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "lib/collective/cuda/gpu.h"

// What the ranks of a group tell each other before they use NCCL, and what each makes of that.
namespace lightship::collective {

// All ranks' values travel as they are, so a change needs a new purpose for the connections.
struct NcclStanding {
  uint64_t version = 0;
  uint64_t gpu = 0;  // Equal for two ranks that NCCL would refuse as sharing a GPU, or else 0.
  // Equal on ranks that hold the same communicator and have launched the same on it, or 0.
  uint64_t history = 0;
};

// NcclStanding::gpu for this process.
uint64_t GpuIdentity(const cuda::Gpu& gpu);

// The history of a communicator that had `history`, after an event of which `bytes` tell.
uint64_t HistoryAfter(uint64_t history, std::span<const char> bytes);

// Whether all hold a communicator that they can go on with.
bool CanKeep(std::span<const NcclStanding> all);

// A final error if `rank` cannot be in a communicator with the ranks below it. Those have been in
// the job for longer, and stay.
absl::Status CheckFit(std::span<const NcclStanding> all, int rank);
bool AllFit(std::span<const NcclStanding> all);

}  // namespace lightship::collective
