#pragma once

#include <memory>

#include "lib/collective/backend.h"
#include "lib/collective/gloo/transport.h"

namespace gloo {
class Context;
}

namespace lightship::collective {

// A context that runs Gloo's unbound-buffer algorithms over `transport`, which must outlive it.
// Gloo's own TCP transport cannot be cancelled, and aborts the process on some faults of a peer.
std::shared_ptr<gloo::Context> MakeGlooContext(Transport& transport, const GroupSpec& spec);

}  // namespace lightship::collective
