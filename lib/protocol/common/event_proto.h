#pragma once

#include "absl/time/time.h"
#include "lib/protocol/common/events.h"
#include "lightship/v1/status.pb.h"

// Events as the API shows them, and as a job's record keeps them.
namespace lightship::protocol {

// A commit and a recalled event have no kind there, and give KIND_UNSPECIFIED.
v1::Event::Kind KindOf(Event::Kind kind);

// All but the id and the cost, which only a lighthouse's monitor knows.
v1::Event ToProto(const Event& event, absl::Time time);

// Sets the heal's bytes, and the rate that follows from them.
void SetBytes(v1::Heal& heal, uint64_t bytes);

}  // namespace lightship::protocol
