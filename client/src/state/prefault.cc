#include "client/src/state/prefault.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <stop_token>
#include <system_error>

namespace lightship::client {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries do not name.
constexpr size_t kWorthAThreadBytes = 32 << 20;
constexpr size_t kStepBytes = 2 << 20;  // A request to stop is seen after this much.

// Works from the end, so that this and the receiver do not fault the same pages side by side.
void Populate(const std::stop_token& stop, const Regions& regions) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (auto region = regions.rbegin(); region != regions.rend(); ++region) {
    for (std::span rest = *region; rest.size() >= page;) {
      const std::span step = rest.last(std::min(rest.size(), kStepBytes));
      const size_t slack = reinterpret_cast<uintptr_t>(step.data()) % page;
      if (stop.stop_requested()) return;
      if (madvise(step.data() - slack, step.size() + slack, kPopulateWrite) != 0) return;
      rest = rest.first(rest.size() - step.size());
    }
  }
}

}  // namespace

std::jthread Prefault(const Regions& regions) {
  size_t bytes = 0;
  for (const auto& region : regions) bytes += region.size();
  if (bytes < kWorthAThreadBytes) return {};
  try {
    return std::jthread(Populate, std::cref(regions));
  } catch (const std::system_error&) {
    return {};
  }
}

}  // namespace lightship::client
