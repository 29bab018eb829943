#include "server/monitor/event_history.h"

#include <algorithm>
#include <utility>

#include "lib/base/invariant.h"
#include "lib/base/text.h"
#include "server/monitor/short_names.h"

namespace lightship::monitor {

v1::Event::Kind KindOf(protocol::Event::Kind kind) {
  using Kind = protocol::Event::Kind;
  switch (kind) {
    case Kind::kArrived:
      return v1::Event::KIND_JOIN;
    case Kind::kLost:
      return v1::Event::KIND_LOST;
    case Kind::kAborted:
      return v1::Event::KIND_ABORT;
    case Kind::kHealed:
      return v1::Event::KIND_HEAL;
    case Kind::kDrained:
      return v1::Event::KIND_DRAIN;
    case Kind::kRolledBack:
      return v1::Event::KIND_ROLLBACK;
    case Kind::kInherited:
      return v1::Event::KIND_FAILOVER;
    case Kind::kFormed:
      return v1::Event::KIND_QUORUM;
    case Kind::kWaiting:
      return v1::Event::KIND_WAIT;
    case Kind::kHeldBack:
      return v1::Event::KIND_HOLD_BACK;
    case Kind::kSlow:
      return v1::Event::KIND_SLOW;
    case Kind::kDiverged:
      return v1::Event::KIND_DIVERGENCE;
    case Kind::kRefused:
      return v1::Event::KIND_REFUSAL;
    case Kind::kFinished:
      return v1::Event::KIND_FINISH;
    case Kind::kFailed:
      return v1::Event::KIND_FAILURE;
    case Kind::kStoreFailed:
      return v1::Event::KIND_STORE_DOWN;
    case Kind::kStoreRecovered:
      return v1::Event::KIND_STORE_UP;
    case Kind::kLeading:
    case Kind::kStandingBy:
      return v1::Event::KIND_ELECTION;
    case Kind::kCordon:
      return v1::Event::KIND_CORDON;
    case Kind::kCommitted:
    case Kind::kRecalled:
      break;
  }
  return v1::Event::KIND_UNSPECIFIED;
}

v1::Event& EventHistory::Add(const protocol::Event& event, absl::Time time) {
  constexpr size_t kMostTextBytes = 2000;
  if (entries_.size() == kMostEvents) {
    entries_.pop_front();
    unpacked_.erase(first_id_++);
  }
  const uint64_t id = first_id_ + entries_.size();
  entries_.push_back({event.job.job, KindOf(event.kind)});
  v1::Event& entry = unpacked_[id];
  entry.set_id(id);
  entry.set_time(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone()));
  entry.set_kind(KindOf(event.kind));
  entry.set_job(event.job.job);
  entry.set_run_id(event.job.run_id);
  entry.set_replica(event.replica);
  entry.set_epoch(event.epoch);
  entry.set_step(event.step);
  entry.set_text(base::Printable(event.text, kMostTextBytes));
  if (event.kind == protocol::Event::Kind::kAborted) entry.set_cause(ShortName(event.cause));
  if (event.kind == protocol::Event::Kind::kHealed) {
    v1::Heal& heal = *entry.mutable_heal();
    heal.set_donor(event.donor);
    heal.set_address(event.address);
    heal.set_seconds(InSeconds(event.elapsed));
    heal.set_total_bytes(event.total_bytes);
    heal.mutable_donors()->Add(event.donors.begin(), event.donors.end());
    heal.set_rolled(event.rolled);
  }
  return entry;
}

v1::Event* EventHistory::Find(uint64_t id) {
  const auto found = unpacked_.find(id);
  return found == unpacked_.end() ? nullptr : &found->second;
}

void EventHistory::Pack() {
  std::erase_if(unpacked_, [&](const auto& each) {
    const auto& [id, event] = each;
    if (!event.pending()) entries_[id - first_id_].packed = event.SerializeAsString();
    return !event.pending();
  });
}

google::protobuf::RepeatedPtrField<v1::Event> EventHistory::List(uint64_t after_id, size_t limit,
                                                                 const Filter& filter) const {
  google::protobuf::RepeatedPtrField<v1::Event> events;
  uint64_t id = first_id_ + entries_.size();
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (--id <= after_id || std::cmp_equal(events.size(), limit)) break;
    if (!filter(entry->job, entry->kind)) continue;
    if (const auto found = unpacked_.find(id); found != unpacked_.end()) {
      *events.Add() = found->second;
    } else {
      INVARIANT(events.Add()->ParseFromString(entry->packed));
    }
  }
  std::reverse(events.pointer_begin(), events.pointer_end());
  return events;
}

}  // namespace lightship::monitor
