#include "server/monitor/event_history.h"

#include <algorithm>
#include <utility>

#include "lib/base/invariant.h"
#include "lib/protocol/common/event_proto.h"

namespace lightship::monitor {

v1::Event& EventHistory::Add(const protocol::Event& event, absl::Time time) {
  return Append(protocol::ToProto(event, time));
}

void EventHistory::Recall(const protocol::JobId& job, const std::string& encoded) {
  v1::Event event;
  if (!event.ParseFromString(encoded) || keys_.contains(event.key())) return;
  event.set_job(job.job);
  event.set_run_id(job.run_id);
  event.clear_pending();
  const uint64_t id = Append(std::move(event)).id();
  entries_.back().packed = unpacked_.extract(id).mapped().SerializeAsString();
}

v1::Event& EventHistory::Append(v1::Event event) {
  if (entries_.size() == kMostEvents) {
    keys_.erase(entries_.front().key);
    entries_.pop_front();
    unpacked_.erase(first_id_++);
  }
  const uint64_t id = first_id_ + entries_.size();
  event.set_id(id);
  entries_.push_back({event.job(), event.kind(), event.key()});
  if (event.key() != 0) keys_.insert(event.key());
  return unpacked_[id] = std::move(event);
}

v1::Event* EventHistory::Find(uint64_t id) {
  const auto found = unpacked_.find(id);
  return found == unpacked_.end() ? nullptr : &found->second;
}

std::vector<v1::Event> EventHistory::Pack() {
  std::vector<v1::Event> with_figures;
  std::erase_if(unpacked_, [&](const auto& each) {
    const auto& [id, event] = each;
    if (event.pending()) return false;
    entries_[id - first_id_].packed = event.SerializeAsString();
    if (event.has_cost_seconds() || event.has_heal()) with_figures.push_back(event);
    return true;
  });
  return with_figures;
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
