#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>

#include "lib/protocol/common/events.h"
#include "lightship/v1/record.pb.h"

namespace lightship::v1 {
class Event;
}

namespace lightship::protocol {

// A job's latest events, in the form in which its record carries them to the next leader. No
// decision depends on them.
class RecentEvents {
 public:
  static constexpr size_t kMostEvents = 100;
  static constexpr size_t kMostBytes = 16 << 10;

  // Moves the events out of a record that has been read. Any that cannot be parsed is left out.
  void TakeFrom(v1::JobRecord& record);
  // Adds the latest to `record`, as far as they fit into `room` more bytes.
  void CopyTo(v1::JobRecord& record, size_t room) const;

  void Add(const Event& event, int64_t unix_ms);
  // Replaces the event that has the same key. False if there is none.
  bool Revise(const v1::Event& event);

  // Calls `visit` with each encoded v1::Event, oldest first.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (const Entry& entry : entries_) visit(entry.encoded);
  }

 private:
  struct Entry {
    uint64_t key = 0;
    std::string encoded;
  };

  void Push(Entry entry);

  std::deque<Entry> entries_;
};

}  // namespace lightship::protocol
