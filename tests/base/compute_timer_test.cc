#include "lib/base/compute_timer.h"

#include <gtest/gtest.h>

#include <thread>

namespace lightship::base {
namespace {

// Returns how long it really took, so that no check depends on the machine's load.
Duration Nap() {
  const Time start = Clock::now();
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return Clock::now() - start;
}

TEST(ComputeTimerTest, ALapHasTheWorkAndNotTheWaits) {
  ComputeTimer timer;
  const Time start = Clock::now();
  EXPECT_EQ(timer.Lap(), Duration());
  const Duration work = Nap();
  Duration wait{};
  {
    const ComputeTimer::Waiting outer;
    const ComputeTimer::Waiting inner;
    wait = Nap();
  }
  const Duration lap = timer.Lap();
  EXPECT_GE(lap, work);
  EXPECT_LE(lap, Clock::now() - start - wait);
}

TEST(ComputeTimerTest, AWaitIsWorkWhileTheGpuIsBusy) {
  ComputeTimer timer;
  const Time start = Clock::now();
  timer.Lap();
  Duration work{};
  Duration wait{};
  {
    const ComputeTimer::Waiting waiting;
    work = Nap();
    std::thread(ComputeTimer::NoteGpuBusy).join();
    wait = Nap();
  }
  const Duration lap = timer.Lap();
  EXPECT_GE(lap, work);
  EXPECT_LE(lap, Clock::now() - start - wait);
}

TEST(ComputeTimerTest, OtherThreadsNeitherWaitForItNorContinueItsLap) {
  ComputeTimer timer;
  timer.Lap();
  Duration elsewhere{};
  std::thread([&] {
    const ComputeTimer::Waiting waiting;
    elsewhere = Nap();
  }).join();
  EXPECT_GE(timer.Lap(), elsewhere);
  std::thread([&] { EXPECT_EQ(timer.Lap(), Duration()); }).join();
}

}  // namespace
}  // namespace lightship::base
