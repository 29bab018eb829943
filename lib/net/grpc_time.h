#pragma once

#include <grpc/support/time.h>

#include <algorithm>

#include "lib/base/clock.h"

namespace lightship::net {

// A deadline as gRPC takes it, on a clock that cannot be set.
inline gpr_timespec ToGrpc(Time deadline) {
  const int64_t nanoseconds = std::max<int64_t>((deadline - Clock::now()).count(), 0);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(nanoseconds, GPR_TIMESPAN));
}

}  // namespace lightship::net
