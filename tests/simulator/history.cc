#include "tests/simulator/history.h"

#include <algorithm>

namespace lightship::sim {

bool History::Epoch::dropped_in_failover(const std::string& replica) const {
  return ending && ending_term > term && std::ranges::count(ending->dropped(), replica) > 0;
}

History::Epoch* History::Find(uint64_t history, uint64_t epoch) {
  const auto found = epochs.find({history, epoch});
  return found == epochs.end() ? nullptr : &found->second;
}

}  // namespace lightship::sim
