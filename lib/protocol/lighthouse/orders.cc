#include "lib/protocol/lighthouse/orders.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace lightship::protocol {

Orders::Orders(const v1::Orders& stored, Time now) {
  for (const std::string& node : stored.cordons()) SetCordon(node, true).IgnoreError();
  for (const uint64_t incarnation : stored.drains()) AddDrain(incarnation, now);
}

v1::Orders Orders::ToProto() const {
  v1::Orders orders;
  for (const std::string& node : cordons_) orders.add_cordons(node);
  for (const Drain& drain : drains_) orders.add_drains(drain.incarnation);
  return orders;
}

absl::StatusOr<bool> Orders::SetCordon(absl::string_view node, bool cordoned) {
  std::string name = absl::AsciiStrToLower(node);
  if (cordons_.contains(name) == cordoned) return false;
  if (!cordoned) {
    cordon_bytes_ -= name.size();
    cordons_.erase(name);
    return true;
  }
  if (cordons_.size() == kMostCordons || cordon_bytes_ + name.size() > kMostCordonBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("at most ", kMostCordons, " nodes can be cordoned, with ", kMostCordonBytes,
                     " bytes of names; uncordon those that are gone"));
  }
  cordon_bytes_ += name.size();
  cordons_.insert(std::move(name));
  return true;
}

bool Orders::AddDrain(uint64_t incarnation, Time now) {
  if (drains(incarnation)) return false;
  if (drains_.size() == kMostDrains) drains_.pop_front();
  drains_.push_back({incarnation, now});
  return true;
}

bool Orders::ForgetOldDrains(Time now) {
  const size_t before = drains_.size();
  while (!drains_.empty() && now - drains_.front().since >= kDrainLife) drains_.pop_front();
  return drains_.size() != before;
}

bool Orders::cordoned(absl::string_view node) const {
  return !cordons_.empty() && cordons_.contains(absl::AsciiStrToLower(node));
}

bool Orders::drains(uint64_t incarnation) const {
  return std::ranges::find(drains_, incarnation, &Drain::incarnation) != drains_.end();
}

}  // namespace lightship::protocol
