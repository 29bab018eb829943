#pragma once

#include <thread>

#include "client/src/state/cursor.h"

namespace lightship::client {

// Has the kernel supply the pages of `regions` on a thread of its own, since that can take as long
// as receiving into them. It changes no byte, and does nothing for little memory or where the
// system cannot help. Destroying the result stops it, and `regions` must live until then.
[[nodiscard]] std::jthread Prefault(const Regions& regions);

}  // namespace lightship::client
