// The stand-in is only worth something if it objects.

#include <csignal>
#include <thread>

#include "tests/nccl/raw_communicator.h"
#include "tests/support/status_matchers.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

TEST(StandIn, EndsAProcessThatBreaksARule) {
  NEEDS_STAND_IN();
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::vector<std::pair<const char*, void (*)(RawCommunicator&)>> mistakes = {
      {"while another was in progress", [](RawCommunicator& c) { c.Allreduce(), c.Allreduce(); }},
      {"two threads", [](RawCommunicator& c) { std::jthread([&] { c.State(); }); }},
      {"capture of a graph",
       [](RawCommunicator&) {
         const collective::cuda::Event event = Require(TheGpu().Mark(nullptr));
         SetControl("other_capture");
         std::jthread([&] { TheGpu().driver().query_event.call(event.handle()); });
       }},
      {"after its abort", [](RawCommunicator& c) { c.nccl.abort.call(c.comm), c.State(); }},
      {"before NCCL had launched", [](RawCommunicator& c) { c.Allreduce(), c.array.Settled(); }},
      {"not on its communicator's GPU", [](RawCommunicator& c) { c.Allreduce(&c); }},
      {"in no set order", [](RawCommunicator& c) { c.array.Read(); }},
      {"neither its own nor pinned",
       [](RawCommunicator& c) {
         ComputeStream().Copy(&c, c.array.tensor().data(), 4).IgnoreError();
       }},
      {"runs past",
       [](RawCommunicator& c) {
         ComputeStream().Zero(c.array.tensor().Slice(0, 2)).IgnoreError();
       }},
  };
  for (const auto& [rule, mistake] : mistakes) {
    const auto make = [mistake = mistake] {
      RawCommunicator raw;
      mistake(raw);
    };
    EXPECT_DEATH(make(), std::string("stand-in: .*") + rule);
  }
  const auto touch = [] {
    const Array array({DataType::kFloat32, 1}, true);
    *static_cast<volatile float*>(array.tensor().data()) = 1;
  };
  EXPECT_EXIT(touch(), testing::KilledBySignal(SIGSEGV), "");
}

}  // namespace
}  // namespace lightship::test
