#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"

namespace lightship::protocol {

// How the lighthouses of one store learn each other's addresses, which the leader passes on to its
// clients. No decision depends on it, so it has a key of its own and ignores the store's failures.
//
// A standby adds its address to the stored list whenever it is missing there. The leader empties
// the list now and then, and everybody forgets an address that has not come back. That needs no
// common clock.
class StandbyList {
 public:
  StandbyList(std::string own_address, Duration lease);

  // Gives the next request for kStandbysKey, if one is due. Its reply goes to OnStoreReply.
  std::optional<StoreRequest> Tick(bool leading, Time now);
  void OnStoreReply(const StoreReply& reply, Time now);

  // This lighthouse's address, and then those of at most kMaxStandbys others.
  std::vector<std::string> lighthouses() const;

 private:
  enum class Request : uint8_t { kNone, kRead, kWrite };

  // What should be stored in place of `found_`, if anything.
  std::optional<std::vector<std::string>> Revised(bool leading, Time now);

  std::string own_address_;
  Duration lease_;
  Request request_ = Request::kNone;
  Time next_read_ = Time::min();
  Time next_clearing_ = Time::min();
  // The result of a read, until the next tick has acted on it.
  std::optional<std::vector<std::string>> found_;
  std::string version_;
  std::map<std::string, Time> last_seen_;
};

}  // namespace lightship::protocol
