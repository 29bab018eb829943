#include "lib/base/resources.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sysexits.h>
#include <unistd.h>

#include <atomic>
#include <new>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::base {
namespace {

constexpr size_t kMiB = 1 << 20;
// What glibc takes for a thread, at most: its stack, and twice its heap while aligning that.
constexpr size_t kAddressesPerThread = (8 + 128) * kMiB;
constexpr size_t kAmpleAddresses = 1024 * kMiB;
constexpr size_t kSpareBytes = 8 * kMiB;
constexpr size_t kReserveBytes = 4 * kMiB;

// Memory that is never used, and is given back when an allocation fails. That leaves room to
// describe the failure and to leave the job.
std::atomic<void*> memory_reserve = nullptr;

// Null if it cannot be had. No page is touched.
void* MapMemory(size_t bytes, int protection = PROT_READ | PROT_WRITE) {
  void* memory = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

bool CanMap(size_t bytes, int protection) {
  void* memory = MapMemory(bytes, protection);
  return memory != nullptr && munmap(memory, bytes) == 0;
}

void ReplaceReserve(void* memory) {
  if (void* old = memory_reserve.exchange(memory)) munmap(old, kReserveBytes);
}

std::string MemoryRemedy() {
  for (const auto& [resource, flag] : {std::pair(RLIMIT_AS, "-v"), {RLIMIT_DATA, "-d"}}) {
    if (rlimit limit = {}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      return absl::StrCat("raise this process's memory limit of ", limit.rlim_cur / kMiB,
                          " MiB (ulimit ", flag, ")");
    }
  }
  return "give this process more memory";
}

// The system gives the same error for a lack of memory for the stack, and for too many threads.
absl::Status NoThread() {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot start a thread; ", MemoryRemedy(),
                   ", or raise the limit on processes (ulimit -u, or the container's pids limit)"));
}

absl::Status TryThreads(int threads) {
  // All the threads must exist at once, so each waits for this mutex before it ends.
  Mutex hold;
  std::vector<std::thread> started;
  started.reserve(threads);
  const absl::Cleanup join = [&] {
    for (std::thread& thread : started) thread.join();
  };
  const MutexLock lock(hold);
  while (std::cmp_less(started.size(), threads)) {
    ASSIGN_OR_RETURN(std::thread thread,
                     StartThread("lightship-room", [&hold] { const MutexLock wait(hold); }));
    started.push_back(std::move(thread));
  }
  return CanMap(kSpareBytes, PROT_READ | PROT_WRITE) ? absl::OkStatus()
                                                     : NoMemoryFor("Lightship's threads");
}

}  // namespace

absl::Status NoMemoryFor(absl::string_view what) {
  return absl::ResourceExhaustedError(absl::StrCat("no memory for ", what, "; ", MemoryRemedy()));
}

absl::Status StatusOfException(const std::exception& error) {
  ReplaceReserve(nullptr);
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return NoMemoryFor("an allocation");
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  if (system != nullptr && system->code() == std::errc::resource_unavailable_try_again) {
    return NoThread();
  }
  return absl::InternalError("internal error, please report it: " + Printable(error.what(), 1000));
}

void RunThread(const char* name, const std::function<void()>& body) {
  pthread_setname_np(pthread_self(), name);
  try {
    body();
  } catch (const std::exception& error) {
    ExitBecause(Annotate(StatusOfException(error), name));
  }
}

absl::StatusOr<std::thread> StartThread(const char* name, const std::function<void()>& body) {
  // A thread that has just been joined still counts against a limit on processes for a moment.
  const Time deadline = Clock::now() + std::chrono::milliseconds(100);
  while (true) {
    try {
      return std::thread([name, body] { RunThread(name, body); });
    } catch (const std::exception& error) {
      if (Clock::now() >= deadline) return StatusOfException(error);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void ExitBecause(const absl::Status& why) {
  // A sink may only queue the line, for a thread that will not get to run.
  SetLogSink({});
  Log(LogLevel::kError, "this process cannot go on: ", why.message());
  FlushLog();
  _exit(EX_OSERR);
}

absl::Status CheckRoomForThreads(int threads) {
  if (memory_reserve == nullptr) ReplaceReserve(MapMemory(kReserveBytes));
  if (!CanMap(kAmpleAddresses + threads * kAddressesPerThread, PROT_NONE)) {
#ifdef M_ARENA_MAX
    mallopt(M_ARENA_MAX, 1);
#endif
    // That comes too late for a process that has many heaps already. These threads then make the
    // heaps that later ones will use, so that the second try sees the room that is left.
    RETURN_IF_ERROR(TryThreads(threads));
  }
  return TryThreads(threads);
}

}  // namespace lightship::base
