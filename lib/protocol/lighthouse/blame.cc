#include "lib/protocol/lighthouse/blame.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"

namespace lightship::protocol {
namespace {

std::vector<Replica*> MembersThat(const Membership& members,
                                  absl::FunctionRef<bool(const Replica&)> wanted) {
  std::vector<Replica*> found;
  std::ranges::copy_if(members.replicas(), std::back_inserter(found),
                       [&](const Replica* member) { return wanted(*member); });
  return found;
}

// What a replica did in a round, as far as others must do the same.
using Conduct = std::pair<std::vector<uint64_t>, std::string>;

// Equal for two replicas if their ranks ran the same collectives with other replicas, if in both or
// neither the ranks disagreed among themselves, and with `by_data` if they ordered their data
// alike.
Conduct ConductOf(const Replica& replica, bool by_data) {
  std::vector<uint64_t> digests = {0};
  for (const RankState& rank : replica.ranks) {
    if (rank.report->replica().digest() != replica.ranks[0].report->replica().digest()) {
      digests[0] = 1;
    }
    digests.insert(digests.end(),
                   {rank.report->lane().digest(), rank.report->gradients().digest()});
  }
  return {digests, by_data ? replica.ranks[0].report->data_order() : ""};
}

// The members whose conduct differed from the prevailing one, if any prevails.
std::vector<Replica*> FindOddOnes(const Membership& members) {
  const bool by_data = std::ranges::none_of(members.replicas(), [](const Replica* member) {
    return member->ranks[0].report->data_order().empty();
  });
  std::map<Conduct, size_t> counts;
  for (const Replica* member : members.replicas()) ++counts[ConductOf(*member, by_data)];
  const auto most = std::ranges::max_element(counts, {}, [](auto& entry) { return entry.second; });
  const Replica* eldest = *std::ranges::min_element(members.replicas(), {}, &Replica::joined_at);
  const Conduct prevailing =
      2 * most->second > members.replicas().size() ? most->first : ConductOf(*eldest, by_data);
  std::vector<Replica*> odd = MembersThat(
      members, [&](const Replica& member) { return ConductOf(member, by_data) != prevailing; });
  return Outvoted(members, odd) ? odd : std::vector<Replica*>();
}

bool Vetoed(const Replica& replica) {
  return std::ranges::any_of(replica.ranks, [](const RankState& rank) {
    return rank.report->join().refusal() == v1::Cause::KIND_VETO;
  });
}

}  // namespace

bool Outvoted(const Membership& members, const std::vector<Replica*>& odd) {
  if (odd.empty() || 2 * odd.size() < members.replicas().size()) return true;
  const auto first = (*std::ranges::min_element(odd, {}, &Replica::joined_at))->joined_at;
  return std::ranges::any_of(members.replicas(), [&](const Replica* member) {
    return member != nullptr && member->joined_at < first;
  });
}

Suspects FindSuspects(const v1::Plan& plan, const Membership& members, const EpochEnd& end) {
  if (end.cause.kind() == v1::Cause::KIND_MISMATCH) return {FindOddOnes(members), true};
  const bool veto = end.cause.kind() == v1::Cause::KIND_VETO;
  std::vector<Replica*> suspects = MembersThat(members, [&](const Replica& member) {
    return std::ranges::count(end.blamed, member.member) > 0 || (veto && Vetoed(member));
  });
  const auto holders = std::ranges::count_if(
      suspects, [&](const Replica* member) { return member->member < plan.holders(); });
  if (!suspects.empty() && !(veto && std::cmp_equal(holders, plan.holders()))) {
    return {suspects, /*certain=*/end.cause.kind() != v1::Cause::KIND_LINK};
  }

  // All vetoed, or all were stuck. If steps were committed before some joined, it may be those.
  suspects = MembersThat(members, [](const Replica& member) { return member.unproven; });
  if (suspects.size() == members.replicas().size()) suspects.clear();
  return {suspects};
}

}  // namespace lightship::protocol
