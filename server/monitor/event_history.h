#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "absl/time/time.h"
#include "lib/protocol/common/effects.h"
#include "lightship/v1/status.pb.h"

namespace lightship::monitor {

// The latest events of a lighthouse, numbered from 1.
class EventHistory {
 public:
  static constexpr size_t kMostEvents = 10'000;

  using Filter = std::function<bool(const std::string& job, v1::Event::Kind kind)>;

  // Adds an event. The caller may change the result until it is packed or forgotten.
  v1::Event& Add(const protocol::Event& event, absl::Time time);
  // Adds an event from a job's record, unless it is here already.
  void Recall(const protocol::JobId& job, const std::string& encoded);
  // Null if the event has been packed or forgotten.
  v1::Event* Find(uint64_t id);

  // Serialises the events that are not pending, which cuts their memory to a third. Returns
  // those of them that have gained figures since they were added.
  std::vector<v1::Event> Pack();

  // The latest `limit` after `after_id` that pass the filter, oldest first.
  google::protobuf::RepeatedPtrField<v1::Event> List(uint64_t after_id, size_t limit,
                                                     const Filter& filter) const;

 private:
  struct Entry {
    std::string job;
    v1::Event::Kind kind;
    uint64_t key = 0;
    std::string packed;
  };

  v1::Event& Append(v1::Event event);

  uint64_t first_id_ = 1;
  std::deque<Entry> entries_;
  std::map<uint64_t, v1::Event> unpacked_;
  std::unordered_set<uint64_t> keys_;
};

}  // namespace lightship::monitor
