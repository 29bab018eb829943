#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lib/collective/cuda/abi.h"
#include "tests/nccl/stand_in/controls.h"

// The stand-in's two GPUs: their memory, their streams, and the order between those. Thread-safe.
namespace lightship::stand_in {

inline constexpr int kGpus = 2;

// Ends the process unless `kept`.
void Enforce(bool kept, const std::string& rule);

void Count(const char* control, int64_t change = 1);

// The calling thread's stack of contexts, as indices of GPUs.
std::vector<int>& Contexts();
int CurrentGpu();

size_t FreeBytes();
void* AllocateOnGpu(size_t bytes, CUstream_st* stream);
void FreeOnGpu(void* memory, CUstream_st* stream);
void* AllocatePinned(size_t bytes);
// Returns the index of the GPU that holds `memory`, or -1.
int GpuOf(const void* memory);

// Where the host finds the bytes of a range that is pinned or on the current GPU.
std::byte* HostAddress(const void* memory, size_t bytes);

struct Access {
  const void* memory;
  size_t bytes;
  bool writes;
};

CUstream_st* NewStream();
void DeleteStream(CUstream_st* stream);

// Runs `work` on the stream's thread. Accesses that clash with another stream's must be ordered
// after them by an event, whether or not those happen to be over.
void Enqueue(CUstream_st* stream, const std::vector<Access>& accesses, std::function<void()> work);

// While NCCL has yet to launch on a stream, nothing else may be put on it.
void Reserve(CUstream_st* stream, bool reserved);

CUevent_st* NewEvent();
void Record(CUevent_st* event, CUstream_st* stream);
void WaitFor(CUevent_st* event, CUstream_st* stream);
bool Reached(CUevent_st* event);

}  // namespace lightship::stand_in
