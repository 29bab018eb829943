#include "lib/protocol/common/capabilities.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"

namespace lightship::protocol {
namespace {

// Lists what `needer` needs and `peer` does not offer. Empty if there is nothing.
std::string Lacking(const v1::Capabilities& needer, const v1::Capabilities& peer) {
  std::vector<std::string> lacking;
  for (const std::string& need : needer.needs()) {
    const bool offered = peer.offers().empty() ? need == kCoreCapability
                                               : std::ranges::count(peer.offers(), need) > 0;
    if (!offered) lacking.push_back(base::Quoted(need));
  }
  return base::ListOf(lacking);
}

}  // namespace

v1::Capabilities OwnCapabilities() {
  v1::Capabilities own;
  own.add_offers(kCoreCapability);
  own.add_offers(kBalanceCapability);
  own.add_offers(kAuditCapability);
  own.add_offers(kHotSparesCapability);
  own.add_offers(kChoicesCapability);
  own.add_offers(kEncryptCapability);
  own.add_needs(kCoreCapability);
  return own;
}

absl::Status CheckCapabilities(const v1::Capabilities& rank, const v1::Capabilities& lighthouse) {
  if (const std::string lacking = Lacking(rank, lighthouse); !lacking.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "this trainer needs ", lacking, ", which the lighthouse lacks; upgrade the lighthouse"));
  }
  if (const std::string lacking = Lacking(lighthouse, rank); !lacking.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the lighthouse needs ", lacking,
                     ", which this trainer lacks; run the same release on both"));
  }
  return absl::OkStatus();
}

}  // namespace lightship::protocol
