// A trainer whose process is short of something: memory, threads, or a reader for its log.

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <limits>
#include <new>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/log.h"
#include "lib/base/resources.h"
#include "tests/client/fixture.h"

namespace {
thread_local size_t largest_allocation = std::numeric_limits<size_t>::max();
}

[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return bytes > largest_allocation ? nullptr : std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { operator delete(memory); }

namespace lightship::test {
namespace {

// While one exists, this thread gets no block of more than 64 KiB.
struct LittleMemory {
  LittleMemory() { largest_allocation = 64 << 10; }
  ~LittleMemory() { largest_allocation = std::numeric_limits<size_t>::max(); }
};

// While one exists, no thread can start, because its stack would not fit in the address space.
class NoThreads {
 public:
  NoThreads() {
    pthread_getattr_default_np(&before_);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, size_t{1} << 60);
    pthread_setattr_default_np(&huge);
    pthread_attr_destroy(&huge);
  }
  ~NoThreads() {
    pthread_setattr_default_np(&before_);
    pthread_attr_destroy(&before_);
  }

 private:
  pthread_attr_t before_;
};

// While one exists, standard error is a pipe that is full.
class BlockedStderr {
 public:
  BlockedStderr() : before_(dup(STDERR_FILENO)) {
    if (pipe(ends_.data()) != 0) std::abort();
    const std::string filling(fcntl(ends_[1], F_GETPIPE_SZ), '\n');
    if (write(ends_[1], filling.data(), filling.size()) < 0) std::abort();
    dup2(ends_[1], STDERR_FILENO);
  }
  ~BlockedStderr() {
    dup2(before_, STDERR_FILENO);
    for (const int descriptor : {before_, ends_[0], ends_[1]}) close(descriptor);
  }

  std::string ReadUntil(const std::string& text) {
    std::string all;
    Await(text, [&] {
      std::array<char, 1 << 16> some;
      for (pollfd more = {ends_[0], POLLIN, 0}; poll(&more, 1, 5) == 1;) {
        all.append(some.data(), read(ends_[0], some.data(), some.size()));
      }
      return all.find(text) != std::string::npos;
    });
    return all;
  }

 private:
  int before_;
  std::array<int, 2> ends_;
};

using Shortage = WithLighthouse;

TEST_F(Shortage, AnAllocationThatFailsInAnyCallIsAFinalError) {
  const std::string text(1 << 20, 'x');
  const std::vector<std::function<void(Manager&)>> calls = {
      [&](Manager& manager) { manager.StartStep().IgnoreError(); },
      [&](Manager& manager) { manager.ReportError(text); },
      [&](Manager& manager) { manager.Record(text, 1); },
      [&](Manager& manager) {
        GradientSync sync(manager);
        for (int i = 0; i < 10'000; ++i) sync.Add(std::to_string(i), 1, DataType::kFloat32);
      }};
  for (int job = 0; const auto& call : calls) {
    const auto manager = Connect({.job = std::to_string(job++), .global_batches = 100'000});
    {
      const LittleMemory little;
      call(*manager);
    }
    EXPECT_THAT(manager->StartStep(), Fails(StatusCode::kResourceExhausted, "no memory")) << job;
  }
}

TEST_F(Shortage, ConnectSaysThatThreadsCannotStart) {
  const Options options = With();
  {
    const NoThreads none;
    EXPECT_THAT(Manager::Connect(options), Fails(StatusCode::kResourceExhausted, "ulimit -u"));
  }
  EXPECT_OK(Manager::Connect(options));
}

TEST_F(Shortage, ACollectiveWithNoThreadFailsTheRank) {
  const auto manager = Connect();
  Begin(*manager);
  const auto no_thread = Fails(StatusCode::kResourceExhausted, "cannot start a thread");
  {
    const NoThreads none;
    EXPECT_THAT(manager->process_group().Barrier().Wait(), no_thread);
  }
  EXPECT_THAT(manager->ShouldCommit(), no_thread);
}

TEST_F(Shortage, AContinuationWithNoThreadRunsOnTheCallers) {
  std::atomic<bool> may_go = false;
  Team(2, With()).Run([&](Manager& manager, int index) {
    Begin(manager);
    ASSERT_OK(manager.process_group().Barrier().Wait());
    if (index == 1) Await("the peer's call", [&] { return may_go.load(); });
    const Work work = manager.process_group().Barrier();
    if (index == 0) {
      const NoThreads none;
      std::thread::id ran_on;
      may_go = true;
      EXPECT_OK(
          work.Then([&](const absl::Status&) { ran_on = std::this_thread::get_id(); }).Wait());
      EXPECT_EQ(ran_on, std::this_thread::get_id());
    }
    Commit(manager);
  });
}

TEST_F(Shortage, ATrainerGoesOnWhileNobodyReadsItsLog) {
  const auto manager = Connect();
  BlockedStderr blocked;
  // The warning for a refused step is logged under the mutex that heartbeats need.
  for (const char* reason : {"the first veto", "the second veto"}) {
    Begin(*manager);
    manager->ReportError(reason);
    EXPECT_FALSE(Require(manager->ShouldCommit()));
  }
  RunSteps(*manager, 2);
  EXPECT_THAT(blocked.ReadUntil("the second veto"), HasSubstr("the first veto"));
}

TEST(BlockedLog, DropsAndCountsOtherLinesButKeepsAnError) {
  BlockedStderr blocked;
  for (int line = 0; line < 3000; ++line) base::Log(base::LogLevel::kInfo, std::string(1000, 'x'));
  base::Log(base::LogLevel::kError, "the last words");
  const std::string log = blocked.ReadUntil("lines were dropped here");
  EXPECT_NE(log.find("the last words"), std::string::npos);
  EXPECT_LT(log.size(), 2 << 20);
}

TEST(BlockedLogDeathTest, QueuedLinesAreWrittenAtExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto log_and_exit = [] {
    base::LogInBackground();  // So that no line is waited for.
    for (int line = 1; line <= 200; ++line) base::Log(base::LogLevel::kInfo, "line ", line);
    std::exit(0);
  };
  EXPECT_EXIT(log_and_exit(), testing::ExitedWithCode(0), "line 200");
}

TEST(ShortageDeathTest, AThreadThatCanTellNobodyEndsTheProcessWithTheCause) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(base::StartThread("starved", [] { throw std::bad_alloc(); })->join(),
              testing::ExitedWithCode(71), "starved: no memory");
}

}  // namespace
}  // namespace lightship::test
