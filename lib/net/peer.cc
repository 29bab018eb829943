#include "lib/net/peer.h"

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "lib/base/text.h"

namespace lightship::net {
namespace {

constexpr absl::string_view kSuspectPayload = "lightship/suspect";

}  // namespace

std::string Peer::name() const { return absl::StrCat(replica, "/", rank); }

absl::Status LinkError(const Peer& peer, const absl::Status& cause) {
  absl::Status status = absl::UnavailableError(
      absl::StrCat("the link to ", base::Printable(peer.name()), " (",
                   base::Printable(peer.address), ") failed: ", cause.message()));
  status.SetPayload(kSuspectPayload, absl::Cord(peer.replica));
  return status;
}

std::string SuspectOf(const absl::Status& status) {
  return std::string(status.GetPayload(kSuspectPayload).value_or(absl::Cord()));
}

}  // namespace lightship::net
