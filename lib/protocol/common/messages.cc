#include "lib/protocol/common/messages.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"
#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// In a large lane the collectives talk only to ranks a power of two away, which keeps the bytes of
// a quorum from growing with the square of its size.
std::vector<uint32_t> Neighbours(uint32_t index, uint32_t size) {
  std::vector<uint32_t> neighbours;
  for (uint32_t hop = 1; hop < size; hop = size <= kFullMeshLimit ? hop + 1 : hop * 2) {
    neighbours.insert(neighbours.end(), {(index + hop) % size, (index + size - hop) % size});
  }
  std::ranges::sort(neighbours);
  neighbours.erase(std::ranges::unique(neighbours).begin(), neighbours.end());
  return neighbours;
}

}  // namespace

const v1::PastEpoch* FindPast(const v1::JobRecord& record, uint64_t epoch) {
  const auto found = std::find_if(record.past().rbegin(), record.past().rend(),
                                  [&](const v1::PastEpoch& past) { return past.epoch() == epoch; });
  return found == record.past().rend() ? nullptr : &*found;
}

uint64_t StepAfter(const v1::Plan& plan, uint64_t rounds) {
  return plan.step() + (plan.heal_only() ? 0 : rounds);
}

uint32_t MostMembers(const v1::Settings& settings) {
  const uint32_t limit = settings.max_replicas() != 0 ? settings.max_replicas() : kMaxReplicas;
  return std::min(limit, kMaxBatchesPerStep / std::max(settings.batches_per_replica(), 1U));
}

v1::Quorum MakeQuorum(const v1::JobRecord& record, uint32_t index, uint32_t rank) {
  const v1::Plan& plan = record.plan();
  const auto member = [&](uint32_t i) -> const v1::Member& {
    return record.members(static_cast<int>(i));
  };
  const auto describe = [&](uint32_t i, v1::Peer& peer) {
    peer.set_index(i);
    peer.set_replica(member(i).replica());
    peer.set_address(member(i).ranks(static_cast<int>(rank)).address());
  };
  v1::Quorum quorum;
  *quorum.mutable_plan() = plan;
  *quorum.mutable_member() = member(index);
  quorum.set_secret(record.secret());
  for (const uint32_t i : Neighbours(index, plan.members())) describe(i, *quorum.add_lane());
  if (index >= plan.holders()) {
    describe(member(index).donor(), *quorum.mutable_donor());
    return quorum;
  }
  for (uint32_t i = plan.holders(); i < plan.members(); ++i) {
    if (member(i).donor() == index) describe(i, *quorum.add_joiners());
  }
  return quorum;
}

v1::Cause MakeCause(v1::Cause::Kind kind, const std::string& text) {
  v1::Cause cause;
  cause.set_kind(kind);
  cause.set_text(base::Printable(text, kMaxTextBytes));
  return cause;
}

v1::Dismissal MakeDismissal(v1::Dismissal::Kind kind) {
  v1::Dismissal dismissal;
  dismissal.set_kind(kind);
  return dismissal;
}

v1::Dismissal MakeDismissal(const absl::Status& error) {
  v1::Dismissal dismissal = MakeDismissal(v1::Dismissal::KIND_ERROR);
  dismissal.set_code(static_cast<int>(error.code()));
  dismissal.set_text(base::Printable(error.message(), 3 * kMaxTextBytes));
  return dismissal;
}

v1::Redirect TryAgain(const std::string& reason) {
  v1::Redirect redirect;
  redirect.set_reason(base::Printable(reason, kMaxTextBytes));
  return redirect;
}

absl::Status StatusOf(const v1::Cause& cause) {
  return cause.kind() == v1::Cause::KIND_MISMATCH ? absl::FailedPreconditionError(cause.text())
                                                  : absl::AbortedError(cause.text());
}

bool Benign(const v1::Cause& cause) {
  return cause.kind() == v1::Cause::KIND_MEMBERSHIP || cause.kind() == v1::Cause::KIND_FINISHED;
}

std::string RankName(const std::string& replica, uint32_t rank) {
  return absl::StrCat(replica, "/", rank);
}

}  // namespace lightship::protocol
