#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"

namespace lightship::net {

// Says when to try each of several addresses, any of which may be silent. It has no socket, thread
// or clock.
//
// In a search each address has its turn, a short head start after the one before. From then on it
// is tried again and again, without waiting for earlier tries, since an address such as that of a
// Kubernetes Service may lead somewhere else each time.
class DialSchedule {
 public:
  static constexpr Duration kHeadStart = std::chrono::milliseconds(100);

  // Begins a search at `start`, among addresses that are given best first. `retry_gap` is the least
  // time between two tries at a silent one. What is known of them from the last search is kept.
  void Begin(const std::vector<std::string>& addresses, Time start, Duration retry_gap);

  // Adds an address to the search, whose turn has come. Does nothing if it is there already.
  void Add(const std::string& address, Time now);

  // The addresses whose turn has come, best first. Only these may win the search.
  std::vector<std::string> Eligible(Time now) const;

  // An address to try now, if there is one. The try counts as begun.
  std::optional<std::string> TakeDue(Time now);
  Time next_due() const;

  // The outcome of a try. One that is given up for silence has none.
  void OnAnswer(const std::string& address);
  void OnFailure(const std::string& address, Time now);

 private:
  struct Entry {
    std::string address;
    Time turn;
    bool holds_up_the_rest = false;
    Time next_try = Time::min();
    std::optional<Time> silent_since;  // When the first try since its last outcome began.
    Duration back_off{};               // Zero unless its last outcome was a failure.
  };

  static Entry* Find(std::vector<Entry>& entries, const std::string& address);

  std::vector<Entry> entries_;
  Duration retry_gap_{};
};

}  // namespace lightship::net
