#include "lib/protocol/lighthouse/recent_events.h"

#include <algorithm>
#include <utility>

#include "lib/base/text.h"
#include "lib/protocol/common/event_proto.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// An entry's tag and length in the record.
constexpr size_t kBytesAroundEvent = 4;

// Leaves out what the record says already, and what only this lighthouse could use.
std::string EncodeForRecord(v1::Event event) {
  event.clear_id();
  event.clear_job();
  event.clear_run_id();
  if (event.text().size() > kMaxTextBytes) {
    event.set_text(base::Printable(event.text(), kMaxTextBytes));
  }
  return event.SerializeAsString();
}

}  // namespace

void RecentEvents::TakeFrom(v1::JobRecord& record) {
  entries_.clear();
  for (const std::string& encoded : record.events()) {
    if (v1::Event event; event.ParseFromString(encoded)) Push({event.key(), encoded});
  }
  record.clear_events();
}

void RecentEvents::CopyTo(v1::JobRecord& record, size_t room) const {
  room = std::min(room, kMostBytes);
  auto first = entries_.end();
  while (first != entries_.begin()) {
    const size_t bytes = std::prev(first)->encoded.size() + kBytesAroundEvent;
    if (bytes > room) break;
    room -= bytes;
    --first;
  }
  for (; first != entries_.end(); ++first) record.add_events(first->encoded);
}

void RecentEvents::Add(const Event& event, int64_t unix_ms) {
  Push({event.key, EncodeForRecord(ToProto(event, absl::FromUnixMillis(unix_ms)))});
}

bool RecentEvents::Revise(const v1::Event& event) {
  const auto found = std::ranges::find(entries_, event.key(), &Entry::key);
  if (found != entries_.end()) found->encoded = EncodeForRecord(event);
  return found != entries_.end();
}

void RecentEvents::Push(Entry entry) {
  if (entries_.size() == kMostEvents) entries_.pop_front();
  entries_.push_back(std::move(entry));
}

}  // namespace lightship::protocol
