#pragma once

#include "lib/protocol/common/effects.h"
#include "server/store/store.h"

namespace lightship::server {

// Writes one line, at a level that suits the event. A commit writes nothing, so that a healthy job
// is silent.
void LogEvent(const protocol::Event& event, const Store& store);

// From now on every line of the log is a JSON object, which for an event includes the event's
// fields. Call it once. It starts a thread, which takes the caller's signal mask.
void LogAsJson();

}  // namespace lightship::server
