#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "absl/time/time.h"
#include "lib/protocol/effects.h"
#include "lightship/v1/status.pb.h"

namespace lightship::monitor {

// What the API calls it. A commit has no kind.
v1::Event::Kind KindOf(protocol::Event::Kind kind);

// The latest events of a lighthouse, numbered from 1.
class EventHistory {
 public:
  static constexpr size_t kMostEvents = 10'000;

  // The result stays in place until it is forgotten.
  v1::Event& Add(const protocol::Event& event, absl::Time time);

  // Null once it has been forgotten.
  v1::Event* Find(uint64_t id);

  // Oldest first.
  const std::deque<v1::Event>& events() const { return events_; }

 private:
  std::deque<v1::Event> events_;
  uint64_t last_id_ = 0;
};

}  // namespace lightship::monitor
