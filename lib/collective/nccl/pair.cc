#include "lib/collective/nccl/pair.h"

#include <utility>

#include "lib/base/status_macros.h"
#include "lib/collective/memory.h"

namespace lightship::collective {

absl::Status TestNcclLink(cuda::Gpu& gpu, std::shared_ptr<net::DataPort> port, GroupSpec pair,
                          std::shared_ptr<AbortWatchdog> watchdog, Time deadline,
                          const net::Cancellation& cancellation) {
  constexpr size_t kBytes = 256 << 10;
  ASSIGN_OR_RETURN(const Allocation memory, Allocate(gpu.device(), kBytes));
  ASSIGN_OR_RETURN(const cuda::Event allocated, gpu.Mark(memory.bytes.stream()));
  NcclGroup group(std::move(port), std::move(pair), {.watchdog = std::move(watchdog)}, nullptr);
  group.SetDeadline(deadline, &cancellation);
  group.Start(gpu);
  const auto allreduce = [&]() -> absl::Status {
    const Collective call = {
        .kind = Kind::kAllreduce, .input = memory.bytes, .output = memory.bytes};
    const LaunchOrder::Turn turn(group.order());
    ASSIGN_OR_RETURN(const cuda::Event end, group.Launch(call, 1, {&allocated, 1}, turn));
    return group.Await(end);
  };
  RETURN_IF_ERROR(allreduce());
  // The abort that follows must not spoil the peer's result. It has that once it joins in another.
  allreduce().IgnoreError();
  return absl::OkStatus();
}

}  // namespace lightship::collective
