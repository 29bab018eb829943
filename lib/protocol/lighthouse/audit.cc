#include "lib/protocol/lighthouse/audit.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/messages.h"

namespace lightship::protocol {
namespace {

void AuditLane(const v1::JobRecord& record, const Ballot& ballot, uint32_t lane,
               AuditResult& result) {
  const uint64_t step = StepAfter(record.plan(), ballot.round());
  std::map<uint64_t, std::vector<uint32_t>> members_by_hash;
  // A member that was just healed is a copy of its donor, so its hash does not count as a witness.
  std::map<uint64_t, size_t> witnesses;
  for (const v1::Member& member : record.members()) {
    const v1::Report* report = ballot.yes(member.index(), lane);
    if (report == nullptr || !report->vote().has_state_hash()) continue;
    result.audited = true;
    members_by_hash[report->vote().state_hash()].push_back(member.index());
    if (step >= member.healed_until()) ++witnesses[report->vote().state_hash()];
  }
  if (members_by_hash.size() <= 1) return;

  size_t total = 0;
  for (const auto& [hash, count] : witnesses) total += count;
  const auto majority =
      std::ranges::find_if(witnesses, [&](const auto& entry) { return 2 * entry.second > total; });
  if (majority == witnesses.end()) {
    result.no_majority = true;
    return;
  }
  members_by_hash.erase(majority->first);
  for (const auto& [hash, members] : members_by_hash) {
    result.minority.insert(members.begin(), members.end());
  }
}

std::vector<std::string> DifferingNames(const v1::Join& a, const v1::Join& b) {
  std::map<std::string, uint64_t> unmatched;
  for (const v1::StateHash& hash : a.hashes()) unmatched.emplace(hash.name(), hash.hash());
  for (const v1::StateHash& hash : b.hashes()) {
    const auto [entry, added] = unmatched.emplace(hash.name(), hash.hash());
    if (!added && entry->second == hash.hash()) unmatched.erase(entry);
  }
  std::vector<std::string> names;
  names.reserve(unmatched.size());
  for (const auto& [name, hash] : unmatched) names.push_back(base::Quoted(name));
  return names;
}

}  // namespace

AuditResult Audit(const v1::JobRecord& record, const Ballot& ballot) {
  AuditResult result;
  for (uint32_t lane = 0; lane < ballot.lanes(); ++lane) AuditLane(record, ballot, lane, result);
  // If every replica is outvoted in some lane, none has the right state as a whole.
  if (result.minority.size() == record.plan().members()) result.no_majority = true;
  if (result.no_majority) result.minority.clear();
  return result;
}

std::string DescribeDivergence(const Membership& members) {
  const Replica* first = nullptr;
  for (const Replica* other : members.replicas()) {
    if (other == nullptr || !other->ready) continue;
    if (first == nullptr) first = other;
    for (uint32_t lane = 0; lane < first->ranks.size(); ++lane) {
      const std::vector<std::string> names =
          DifferingNames(first->ranks[lane].report->join(), other->ranks[lane].report->join());
      if (names.empty()) continue;
      return absl::StrCat(": ", base::ListOf(names), names.size() == 1 ? " differs" : " differ",
                          " between ", RankName(first->name, lane), " and ",
                          RankName(other->name, lane));
    }
  }
  return "";
}

absl::Status AuditError(const v1::Cause& cause, const Membership& members) {
  return absl::DataLossError(absl::StrCat(
      cause.text(), DescribeDivergence(members),
      ". Check that all the state an update depends on is registered (optimizer, scheduler, "
      "scaler), that updates are deterministic, and that per-replica state is marked as not "
      "replicated; otherwise suspect the hardware"));
}

}  // namespace lightship::protocol
