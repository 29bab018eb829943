#pragma once

#include <chrono>
#include <cstddef>

#include "lib/base/clock.h"

namespace lightship::server {

// A stream that passes one of these is ended with a status that says which.
struct StreamLimits {
  size_t max_streams = 65536;
  size_t max_channels = 8192;
  // Messages that wait for a slow reader. There is room for a quorum on every channel.
  size_t max_queued_bytes = size_t{64} << 20;
  // How long a stream may have no open channel, such as before its first Hello.
  Duration idle_timeout = std::chrono::seconds(10);
};

}  // namespace lightship::server
