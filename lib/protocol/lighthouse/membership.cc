#include "lib/protocol/lighthouse/membership.h"

#include <algorithm>
#include <utility>

#include "lib/base/invariant.h"

namespace lightship::protocol {

Membership::Membership(const v1::JobRecord& record, std::vector<Replica*> replicas)
    : replicas_(std::move(replicas)) {
  INVARIANT(std::cmp_equal(replicas_.size(), record.members_size()));
  for (const v1::Member& member : record.members()) {
    if (Replica* replica = replicas_[member.index()]) {
      INVARIANT(!replica->member && std::cmp_equal(replica->ranks.size(), member.ranks_size()));
      replica->member = member.index();
    } else {
      Lose(member.index(), {.why = member.replica() + " was replaced, or had other settings"});
    }
  }
}

bool Membership::Lose(uint32_t index, Loss loss) {
  INVARIANT(index < replicas_.size());
  return losses_.emplace(index, std::move(loss)).second;
}

bool Membership::LostTogether(uint32_t count) const {
  return 2 * std::distance(losses_.begin(), losses_.lower_bound(count)) > count ||
         std::ranges::any_of(
             losses_, [](const auto& entry) { return entry.second.kind == Loss::Kind::kCutOff; });
}

void Membership::Remove(Replica& replica) {
  if (!replica.member) return;
  const uint32_t index = *std::exchange(replica.member, std::nullopt);
  // Callers rely on this: if losses() is empty, replicas() has no null entry.
  INVARIANT(replicas_[index] == &replica && losses_.contains(index));
  replicas_[index] = nullptr;
}

void Membership::Disband() {
  for (Replica* replica : std::exchange(replicas_, {})) {
    if (replica != nullptr) replica->member.reset();
  }
  losses_.clear();
}

Replica* Membership::Find(const std::string& name) const {
  const auto found = std::ranges::find_if(replicas_, [&](const Replica* replica) {
    return replica != nullptr && replica->name == name;
  });
  return found == replicas_.end() ? nullptr : *found;
}

}  // namespace lightship::protocol
