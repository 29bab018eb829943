#include "lib/protocol/lighthouse/heal_routes.h"

#include <algorithm>
#include <array>

#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

// In a chain every link carries one copy, so all its members are done at nearly the same time. Each
// hop adds a little delay, though, so longer chains branch: every joiner heads at most one more.
constexpr uint32_t kLongestChain = 32;

}  // namespace

// There is a line of joiners for each holder, and `place` counts along one.
std::optional<uint32_t> PassedOnBy(const v1::Plan& plan, uint32_t index) {
  if (!plan.chunks() || PartOf(plan, index) != Part::kHealer) return std::nullopt;
  const uint32_t place = (index - HoldersAfter(plan, 0)) / plan.holders();
  if (place == 0) return std::nullopt;
  const uint32_t parent = place % kLongestChain != 0 ? place - 1 : place / kLongestChain - 1;
  return index - (place - parent) * plan.holders();
}

uint32_t PassesOn(const v1::Plan& plan, uint32_t index) {
  if (PartOf(plan, index) != Part::kHealer) return 0;
  const uint64_t place = (index - HoldersAfter(plan, 0)) / plan.holders();
  return std::ranges::count_if(std::array{place + 1, (place + 1) * kLongestChain},
                               [&](uint64_t to) {
                                 const uint64_t child = index + (to - place) * plan.holders();
                                 return child < plan.members() && PassedOnBy(plan, child) == index;
                               });
}

std::vector<uint32_t> MoreDonors(const v1::Plan& plan, const v1::Member& member) {
  std::vector<uint32_t> more;
  if (!plan.chunks() || PassedOnBy(plan, member.index())) return more;
  for (uint32_t i = 1; i < std::min(plan.holders(), kMaxDonors); ++i) {
    more.push_back((member.donor() + i) % plan.holders());
  }
  return more;
}

}  // namespace lightship::protocol
