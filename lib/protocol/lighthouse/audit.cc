#include "lib/protocol/lighthouse/audit.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/messages.h"
#include "lib/protocol/common/state_sketch.h"
#include "lib/protocol/lighthouse/record.h"

namespace lightship::protocol {
namespace {

// Gives the hash of one rank of a member, if it has sent one.
using HashOf = absl::FunctionRef<std::optional<uint64_t>(uint32_t member, uint32_t lane)>;

constexpr const char* kAuditAdvice =
    ". Check that all the state an update depends on is registered (optimizer, scheduler, "
    "scaler), that updates are deterministic, and that per-replica state is marked as not "
    "replicated; otherwise suspect the hardware";

void AuditLane(const v1::JobRecord& record, uint64_t step, HashOf hash_of, uint32_t lane,
               AuditResult& result) {
  std::map<uint64_t, std::vector<uint32_t>> members_by_hash;
  // A member that was just healed is a copy of its donor, so its hash does not count as a witness.
  std::map<uint64_t, size_t> witnesses;
  for (const v1::Member& member : record.members()) {
    const std::optional<uint64_t> hash = hash_of(member.index(), lane);
    if (!hash) continue;
    result.audited = true;
    members_by_hash[*hash].push_back(member.index());
    if (step >= member.healed_until()) ++witnesses[*hash];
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

AuditResult AuditLanes(const v1::JobRecord& record, uint64_t step, HashOf hash_of) {
  AuditResult result;
  for (int lane = 0; lane < record.members(0).ranks_size(); ++lane) {
    AuditLane(record, step, hash_of, lane, result);
  }
  // If every replica is outvoted in some lane, none has the right state as a whole.
  if (result.minority.size() == HoldersAfter(record.plan(), 1)) result.no_majority = true;
  if (result.no_majority) result.minority.clear();
  return result;
}

// Such as `"weights" differs`, or `"bias", "weights" and others differ`.
std::string DescribeDifference(const StateDifference& difference) {
  if (difference.names.empty()) return "several tensors differ";
  // ListOf would count those that it leaves out, as if there were no others.
  constexpr size_t kMostBeforeOthers = 4;
  std::vector<std::string> names;
  for (const std::string& name : difference.names) {
    if (difference.has_others && names.size() == kMostBeforeOthers) break;
    names.push_back(base::Quoted(name));
  }
  if (difference.has_others) names.emplace_back("others");
  return base::ListOf(names) + (names.size() == 1 ? " differs" : " differ");
}

// `hashes_of` gives null for a rank that is to be left out.
std::string DescribeDivergence(
    const Membership& members,
    absl::FunctionRef<const HashList*(const Replica&, uint32_t)> hashes_of) {
  const Replica* first = nullptr;
  for (const Replica* other : members.replicas()) {
    if (other == nullptr || hashes_of(*other, 0) == nullptr) continue;
    if (first == nullptr) first = other;
    for (uint32_t lane = 0; lane < first->ranks.size(); ++lane) {
      const HashList* ours = hashes_of(*first, lane);
      const HashList* theirs = hashes_of(*other, lane);
      if (ours == nullptr || theirs == nullptr) continue;
      const StateDifference difference = DifferenceOf(*ours, *theirs);
      if (difference.empty()) continue;
      return absl::StrCat(": ", DescribeDifference(difference), " between ",
                          RankName(first->name, lane), " and ", RankName(other->name, lane));
    }
  }
  return "";
}

// The rank's request for an audit of the job's latest commit, or null.
const v1::AuditRequest* RequestOf(const RankState& rank, uint64_t step) {
  const v1::Report* report = rank.report.get();
  const bool asked = report != nullptr && report->has_audit() && report->position().step() == step;
  return asked ? &report->audit() : nullptr;
}

// Whether the rank has yet to hear of that commit, or to finish the update that follows it.
bool MayStillAsk(const RankState& rank, uint64_t step) {
  const v1::Report* report = rank.report.get();
  if (report == nullptr) return true;
  if (report->position().step() != step) return report->parked();
  return report->between_rounds() && !report->has_audit();
}

}  // namespace

AuditResult Audit(const v1::JobRecord& record, const Ballot& ballot) {
  if (!ballot.hashed()) return {};
  const auto vote_with_hash = [&](uint32_t member, uint32_t lane) -> const v1::Vote* {
    const v1::Report* report = ballot.yes(member, lane);
    return report != nullptr && report->vote().has_state_hash() ? &report->vote() : nullptr;
  };
  const auto compare = [&](bool samples) {
    return AuditLanes(record, StepAfter(record.plan(), ballot.round()),
                      [&](uint32_t member, uint32_t lane) -> std::optional<uint64_t> {
                        const v1::Vote* vote = vote_with_hash(member, lane);
                        if (vote == nullptr || vote->hashed_sample() != samples)
                          return std::nullopt;
                        return ballot.figures(member, lane).state_hash();
                      });
  };
  bool samples = false;
  bool wholes = false;
  bool beside_compute = false;
  for (uint32_t member = 0; member < record.plan().members(); ++member) {
    for (uint32_t lane = 0; lane < ballot.lanes(); ++lane) {
      const v1::Vote* vote = vote_with_hash(member, lane);
      if (vote == nullptr) continue;
      (vote->hashed_sample() ? samples : wholes) = true;
      beside_compute = beside_compute || vote->hashed_beside_compute();
    }
  }
  if (samples && wholes) {
    return {.audited = true, .inconclusive = !compare(true).passed() || !compare(false).passed()};
  }
  AuditResult result = compare(samples);
  result.inconclusive = beside_compute && !result.passed();
  return result;
}

std::string DescribeAudit(const v1::JobRecord& record, const AuditResult& audit, uint64_t step) {
  std::vector<std::string> names;
  names.reserve(audit.minority.size());
  for (const uint32_t index : audit.minority) names.push_back(MemberAt(record, index).replica());
  return absl::StrCat("audit at step ", step, ": ",
                      audit.no_majority
                          ? "the replicas' state differs, and there is no majority"
                          : "the state of " + base::ListOf(names) + " differs from the majority's");
}

std::string DescribeDivergence(const Membership& members) {
  return DescribeDivergence(members, [](const Replica& replica, uint32_t lane) {
    return replica.ready ? &replica.ranks[lane].report->join().hashes() : nullptr;
  });
}

absl::Status AuditError(const v1::Cause& cause, const Membership& members) {
  return absl::DataLossError(absl::StrCat(cause.text(), DescribeDivergence(members), kAuditAdvice));
}

void StepAudit::OnRequest(RankRef rank, const v1::AuditRequest& request) {
  hashes_[{*rank.replica->member, rank.rank}] = request.hash();
  awaited_ = awaited_ || request.waiting();
}

std::vector<Send> StepAudit::TakeAnswers(const v1::JobRecord& record, const Membership& members) {
  if (!awaited_) return {};
  bool lacks_hashes = false;
  for (const Replica* member : members.replicas()) {
    if (!members.survives(member) || member->member >= HoldersAfter(record.plan(), 1)) continue;
    for (const RankState& rank : member->ranks) {
      if (MayStillAsk(rank, step_)) return {};
      const v1::AuditRequest* request = RequestOf(rank, step_);
      if (request != nullptr && request->waiting() && request->hashes().empty())
        lacks_hashes = true;
    }
  }
  awaited_ = false;
  const AuditResult result = AuditLanes(record, step_, [&](uint32_t member, uint32_t lane) {
    const auto found = hashes_.find({member, lane});
    return found != hashes_.end() ? std::optional(found->second) : std::nullopt;
  });
  const auto doubted = [&](uint32_t index) {
    return result.no_majority || result.minority.contains(index);
  };

  v1::AuditAnswer answer;
  answer.set_step(step_);
  answer.set_wants_hashes(!result.passed() && lacks_hashes);
  answer.set_primary_doubted(doubted(0));
  if (!result.passed()) {
    const std::string where =
        DescribeDivergence(members, [&](const Replica& replica, uint32_t lane) {
          const v1::AuditRequest* request = RequestOf(replica.ranks[lane], step_);
          return request != nullptr && request->waiting() ? &request->hashes() : nullptr;
        });
    answer.set_finding(
        base::Printable(DescribeAudit(record, result, step_) + where, kMaxTextBytes) +
        kAuditAdvice);
  }
  std::vector<Send> sends;
  for (const Replica* member : members.replicas()) {
    if (member == nullptr) continue;
    Send& send = sends.emplace_back();
    answer.set_doubted(doubted(*member->member));
    *send.message.mutable_pulse()->mutable_audit() = answer;
    for (const RankState& rank : member->ranks) {
      const v1::AuditRequest* request = RequestOf(rank, step_);
      if (request == nullptr || !request->waiting()) continue;
      if (!answer.wants_hashes() || request->hashes().empty()) send.to.push_back(rank.session);
    }
  }
  return sends;
}

}  // namespace lightship::protocol
