#pragma once

#include <chrono>
#include <cstddef>

#include "lib/base/clock.h"

namespace lightship::server {

// A stream that exceeds one of these limits is ended with a status that names it.
struct StreamLimits {
  size_t max_streams = 65536;
  size_t max_channels = 8192;
  // The bytes queued for a client that reads slowly. This is enough for a Quorum message on every
  // channel.
  size_t max_queued_bytes = size_t{64} << 20;
  // How long a stream may have no open channel, such as before its first Hello.
  Duration idle_timeout = std::chrono::seconds(10);
};

}  // namespace lightship::server
