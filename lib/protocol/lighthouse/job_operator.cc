// Draining and evicting at an operator's request.

#include <algorithm>

#include "absl/strings/match.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/lighthouse/job.h"

namespace lightship::protocol {
namespace {

bool Matches(const v1::Selector& selector, const RankState& rank) {
  const auto& wanted = selector.incarnations();
  return rank.alive &&
         (selector.node().empty() || absl::EqualsIgnoreCase(selector.node(), rank.node)) &&
         (wanted.empty() || std::ranges::find(wanted, rank.endpoint.incarnation()) != wanted.end());
}

}  // namespace

std::vector<Replica*> Job::Pick(const v1::Selector& selector, Targets& targets) {
  std::vector<Replica*> picked;
  if (!selector.job().empty() && selector.job() != id_.job) return picked;
  if (selector.has_run_id() && selector.run_id() != id_.run_id) return picked;
  for (auto& [name, replica] : roster_.replicas()) {
    if (!selector.replica().empty() && selector.replica() != name) continue;
    if (std::ranges::none_of(replica.ranks,
                             [&](const RankState& rank) { return Matches(selector, rank); })) {
      continue;
    }
    picked.push_back(&replica);
    v1::Target& target = *targets.Add();
    target.set_job(id_.job);
    target.set_run_id(id_.run_id);
    target.set_replica(name);
    for (const RankState& rank : replica.ranks) {
      if (rank.alive) target.add_incarnations(rank.endpoint.incarnation());
    }
  }
  return picked;
}

void Job::Drain(const v1::Selector& selector, Targets& targets) {
  for (Replica* replica : Pick(selector, targets)) replica->drain = true;
}

void Job::Evict(const v1::Selector& selector, Targets& targets) {
  const std::vector<Replica*> picked = Pick(selector, targets);
  for (Replica* replica : picked) {
    const std::string why = replica->name + " was evicted by an operator";
    Lose(*replica, why);
    SendAway(*replica, MakeDismissal(absl::AbortedError(why)));
    Roster::Retire(*replica, reign_.next_birth(), reign_.now);
  }
  if (!picked.empty()) Review();
}

}  // namespace lightship::protocol
