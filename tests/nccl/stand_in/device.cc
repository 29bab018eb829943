#include "tests/nccl/stand_in/device.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <thread>
#include <utility>

#include "lib/base/mutex.h"

namespace {

using Lock = lightship::base::MutexLock;

// Guards all of the stand-in's state, streams and events included. Its destructor does nothing, so
// streams can still use it while the process exits.
constinit lightship::base::Mutex machine_mutex;

}  // namespace

// For each stream, how many of its operations are known to be over.
using VectorClock = std::map<const CUstream_st*, uint64_t>;

struct CUstream_st {
  int gpu = 0;
  VectorClock follows ABSL_GUARDED_BY(machine_mutex);  // What its next operation comes after.
  uint64_t queued ABSL_GUARDED_BY(machine_mutex) = 0;
  uint64_t finished ABSL_GUARDED_BY(machine_mutex) = 0;
  std::deque<std::function<void()>> queue ABSL_GUARDED_BY(machine_mutex);
  bool reserved ABSL_GUARDED_BY(machine_mutex) = false;
  bool deleted ABSL_GUARDED_BY(machine_mutex) = false;
};

struct CUevent_st {
  int gpu = 0;
  const CUstream_st* stream ABSL_GUARDED_BY(machine_mutex) = nullptr;
  uint64_t position ABSL_GUARDED_BY(machine_mutex) = 0;
  VectorClock follows ABSL_GUARDED_BY(machine_mutex);
  bool awaited ABSL_GUARDED_BY(machine_mutex) = false;  // By the main thread, since its recording.
};

namespace lightship::stand_in {
namespace {

struct Region {
  size_t bytes = 0;
  int gpu = -1;  // Or pinned.
  std::byte* contents = nullptr;
  bool freed = false;
};

struct PendingAccess {
  Access access;
  const CUstream_st* stream;
  uint64_t position;
};

struct Machine {
  base::CondVar changed;
  std::map<std::string, int64_t> controls ABSL_GUARDED_BY(machine_mutex);
  std::map<const std::byte*, Region> regions ABSL_GUARDED_BY(machine_mutex);
  std::deque<CUstream_st> streams ABSL_GUARDED_BY(machine_mutex);
  std::deque<CUevent_st> events ABSL_GUARDED_BY(machine_mutex);
  std::array<CUstream_st*, kGpus> default_streams ABSL_GUARDED_BY(machine_mutex){};
  VectorClock host ABSL_GUARDED_BY(machine_mutex);
  std::vector<PendingAccess> pending
      ABSL_GUARDED_BY(machine_mutex);  // Not known by the host to be over.
};

// Never destroyed, since streams run until the process ends.
Machine& machine = *new Machine;

void Merge(VectorClock& ours, const VectorClock& theirs) {
  for (const auto& [stream, position] : theirs) ours[stream] = std::max(ours[stream], position);
}

void Serve(CUstream_st* stream) {
  const Lock lock(machine_mutex);
  while (true) {
    machine.changed.Wait(machine_mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
      return stream->deleted || !stream->queue.empty();
    });
    if (stream->queue.empty()) return;
    const std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    {
      const base::MutexUnlock unlock(machine_mutex);
      work();
    }
    ++stream->finished;
    machine.changed.NotifyAll();
  }
}

CUstream_st* StartStream() ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
  CUstream_st* stream = &machine.streams.emplace_back(CUstream_st{.gpu = CurrentGpu()});
  std::thread(Serve, stream).detach();
  return stream;
}

CUstream_st& Named(CUstream_st* stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
  CUstream_st*& standard = machine.default_streams[CurrentGpu()];
  if (stream == nullptr && standard == nullptr) standard = StartStream();
  if (stream == nullptr) stream = standard;
  Enforce(!stream->deleted, "a stream was used after it was destroyed");
  Enforce(stream->gpu == CurrentGpu(), "a stream was used with another GPU current");
  return *stream;
}

CUstream_st& Unreserved(CUstream_st* named) ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
  CUstream_st& stream = Named(named);
  Enforce(!stream.reserved,
          "an event or other work went on a stream before NCCL had launched there");
  Merge(stream.follows, machine.host);
  return stream;
}

void Push(CUstream_st& stream, std::function<void()> work)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
  stream.queue.push_back(std::move(work));
  stream.follows[&stream] = ++stream.queued;
  machine.changed.NotifyAll();
}

bool Clash(const Access& a, const Access& b) {
  const auto x = reinterpret_cast<uintptr_t>(a.memory);
  const auto y = reinterpret_cast<uintptr_t>(b.memory);
  return (a.writes || b.writes) && x < y + b.bytes && y < x + a.bytes;
}

std::pair<const std::byte* const, Region>* Find(const void* memory)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
  const auto* at = static_cast<const std::byte*>(memory);
  auto after = machine.regions.upper_bound(at);
  if (after == machine.regions.begin()) return nullptr;
  --after;
  return at < after->first + after->second.bytes && !after->second.freed ? &*after : nullptr;
}

std::byte* MapPages(size_t bytes, int protection) {
  void* pages = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Enforce(pages != MAP_FAILED, "the host has no memory left");
  return static_cast<std::byte*>(pages);
}

}  // namespace

void Enforce(bool kept, const std::string& rule) {
  if (kept) return;
  std::fprintf(stderr, "stand-in: %s\n", rule.c_str());
  std::abort();
}

void Count(const char* control, int64_t change) {
  const Lock lock(machine_mutex);
  machine.controls[control] += change;
}

std::vector<int>& Contexts() {
  // Leaked, as a thread's last destructors may still call CUDA.
  thread_local auto* const contexts = new std::vector<int>;
  return *contexts;
}

int CurrentGpu() {
  Enforce(!Contexts().empty(), "a call was made with no context current");
  return Contexts().back();
}

size_t FreeBytes() {
  const int64_t size = StandInGet("memory_bytes");
  const int64_t taken = StandInGet("cached_bytes") + StandInGet("used_bytes");
  if (StandInGet("memory_full") != 0) return 0;
  return size == 0 ? size_t{1} << 40 : std::max<int64_t>(size - taken, 0);
}

// Its addresses have no pages behind them, unless memory is unified, and are never used again.
void* AllocateOnGpu(size_t bytes, CUstream_st* stream) {
  std::byte* contents = MapPages(bytes, PROT_READ | PROT_WRITE);
  std::byte* memory = StandInGet("unified") != 0 ? contents : MapPages(bytes, PROT_NONE);
  std::memset(contents, 0xCD, bytes);
  Count("used_bytes", static_cast<int64_t>(bytes));
  {
    const Lock lock(machine_mutex);
    machine.regions[memory] = {bytes, CurrentGpu(), contents};
  }
  Enqueue(stream, {{memory, bytes, true}}, [] {});
  return memory;
}

void FreeOnGpu(void* memory, CUstream_st* stream) {
  Region region;
  {
    const Lock lock(machine_mutex);
    auto* found = Find(memory);
    Enforce(found != nullptr && found->first == memory, "memory was freed that was not allocated");
    found->second.freed = true;
    region = found->second;
  }
  Count("used_bytes", -static_cast<int64_t>(region.bytes));
  Enqueue(stream, {{memory, region.bytes, true}}, [=] {
    mmap(region.contents, region.bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  });
}

void* AllocatePinned(size_t bytes) {
  std::byte* memory = MapPages(bytes, PROT_READ | PROT_WRITE);
  const Lock lock(machine_mutex);
  machine.regions[memory] = {.bytes = bytes, .contents = memory};
  return memory;
}

int GpuOf(const void* memory) {
  const Lock lock(machine_mutex);
  if (const auto* found = Find(memory)) return found->second.gpu;
  return machine.controls["unified"] != 0 ? 0 : -1;
}

std::byte* HostAddress(const void* memory, size_t bytes) {
  const Lock lock(machine_mutex);
  auto* at = static_cast<std::byte*>(const_cast<void*>(memory));
  const auto* found = Find(memory);
  if (found == nullptr && machine.controls["unified"] != 0) return at;
  Enforce(found != nullptr, "the GPU was given memory that is neither its own nor pinned");
  const auto& [start, region] = *found;
  Enforce(at + bytes <= start + region.bytes,
          "the GPU was given a range that runs past its memory");
  Enforce(region.gpu < 0 || region.gpu == CurrentGpu(), "the GPU was given another GPU's memory");
  return region.contents + (at - start);
}

CUstream_st* NewStream() {
  const Lock lock(machine_mutex);
  return StartStream();
}

void DeleteStream(CUstream_st* stream) {
  const Lock lock(machine_mutex);
  Named(stream).deleted = true;
  machine.changed.NotifyAll();
}

void Enqueue(CUstream_st* named, const std::vector<Access>& accesses, std::function<void()> work) {
  const Lock lock(machine_mutex);
  CUstream_st& stream = Unreserved(named);
  for (const PendingAccess& earlier : machine.pending) {
    if (stream.follows[earlier.stream] >= earlier.position) continue;
    for (const Access& access : accesses) {
      Enforce(!Clash(access, earlier.access), "two streams use the same memory in no set order");
    }
  }
  Push(stream, std::move(work));
  for (const Access& access : accesses) machine.pending.push_back({access, &stream, stream.queued});
}

void Reserve(CUstream_st* stream, bool reserved) {
  const Lock lock(machine_mutex);
  Named(stream).reserved = reserved;
}

CUevent_st* NewEvent() {
  const Lock lock(machine_mutex);
  return &machine.events.emplace_back(CUevent_st{.gpu = CurrentGpu()});
}

void Record(CUevent_st* event, CUstream_st* named) {
  const Lock lock(machine_mutex);
  const CUstream_st& stream = Unreserved(named);
  Enforce(event->gpu == stream.gpu, "an event was recorded on another GPU's stream");
  *event = {event->gpu, &stream, stream.queued, stream.follows};
}

void WaitFor(CUevent_st* event, CUstream_st* named) {
  const Lock lock(machine_mutex);
  CUstream_st& stream = Unreserved(named);
  Enforce(event->stream != nullptr, "an event was waited for before it was recorded");
  Merge(stream.follows, event->follows);
  Push(stream, [other = event->stream, position = event->position] {
    const Lock waiting(machine_mutex);
    machine.changed.Wait(machine_mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
      return other->finished >= position;
    });
  });
}

bool Reached(CUevent_st* event) {
  const Lock lock(machine_mutex);
  Enforce(event->stream != nullptr, "an event was queried before it was recorded");
  if (syscall(SYS_gettid) == getpid() && !std::exchange(event->awaited, true))
    ++machine.controls["host_waits"];
  if (event->stream->finished < event->position) return false;
  Merge(machine.host, event->follows);
  std::erase_if(machine.pending,
                [](const PendingAccess& earlier) ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_mutex) {
                  return machine.host[earlier.stream] >= earlier.position;
                });
  return true;
}

}  // namespace lightship::stand_in

void StandInSet(const char* control, int64_t value) {
  const Lock lock(machine_mutex);
  lightship::stand_in::machine.controls[control] = value;
}

int64_t StandInGet(const char* control) {
  const Lock lock(machine_mutex);
  return lightship::stand_in::machine.controls[control];
}
