#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/protocol/common/events.h"
#include "lightship/v1/session.pb.h"

// What a server's state machine asks its driver to do.
namespace lightship::protocol {

// One rank's channel on one stream. Chosen by the driver, and never used twice.
enum class SessionId : uint64_t { kNone = 0 };

// A stored value. The version is opaque, and never comes back once it has changed, not even after
// the store is wiped. An empty version means that the key does not exist.
struct Versioned {
  std::string value;
  std::string version;
};

// Keys have at most 63 characters of a-z, 0-9 and '-'. The driver answers each request once, in
// bounded time, and there is at most one unanswered request per key.
//
// A read gives the value. A write is a compare-and-swap: it gives the new version, Aborted if the
// key is not at `expected_version`, or any other error if it may or may not land, now or later.
// DataLoss means that what is stored is damaged.
struct StoreRequest {
  std::string key;
  std::optional<std::string> value;  // Unset for a read.
  std::string expected_version;
};
using StoreReply = absl::StatusOr<Versioned>;

struct Send {
  std::vector<SessionId> to;
  v1::LighthouseMessage message;
};

// The driver carries these out in the order of the fields.
struct Effects {
  std::vector<Send> sends;
  // Sessions that the lighthouse has forgotten. Close each once its messages have been sent.
  std::vector<SessionId> hangups;
  std::vector<StoreRequest> store_requests;
  std::vector<Event> events;
};

}  // namespace lightship::protocol
