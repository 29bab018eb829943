#include "tests/simulator/data_plane.h"

#include <algorithm>
#include <utility>

namespace lightship::sim {

Group::Group(World& world, size_t size, bool reliable)
    : world_(world),
      reliable_(reliable),
      notices_leavers_(reliable || world.random.Percent(world.reset_connections)),
      pending_(size) {}

void Group::Issue(uint32_t member, const std::shared_ptr<Call>& call) {
  pending_[member] = call;
  if (leaver_) return FailPending();
  if (std::ranges::count(pending_, nullptr) == 0) Complete();
}

void Group::Leave(uint32_t member, const std::string& replica) {
  pending_[member].reset();
  if (!leaver_) leaver_ = replica;
  FailPending();
}

void Group::Complete() {
  Gradient total;
  Machines machines = 0;
  std::string mismatch;
  for (const auto& call : pending_) {
    total.sum += call->gradient.sum;
    std::ranges::copy(call->gradient.batches, std::back_inserter(total.batches));
    machines |= call->caller->machine();
    if (call->description == pending_[0]->description) continue;
    mismatch = absl::StrCat(call->caller->name(), " is in ", call->description, " and ",
                            pending_[0]->caller->name(), " in ", pending_[0]->description);
  }
  const bool may_break = !reliable_ && pending_.size() > 1;
  // In a ring, a link that carries no data holds everybody up. In a tree, some may get their
  // result.
  const bool ring = world_.random.Percent(50);
  const auto open_at = [&](const Call& call) {
    const Machines here = call.caller->machine();
    return reliable_ ? world_.now() : world_.OpenAt(machines & ~here, here, Traffic::kLargeData);
  };
  Time all_open = world_.now();
  for (size_t i = 0; ring && i < pending_.size(); ++i)
    all_open = std::max(all_open, open_at(*pending_[i]));
  size_t broken = 0;
  for (size_t i = 0; i < pending_.size(); ++i) {
    Call& call = *pending_[i];
    call.gradient = total;
    call.model = pending_[0]->model;
    absl::Status result;
    if (!mismatch.empty()) {
      result = absl::FailedPreconditionError(mismatch);
    } else if (may_break &&
               (call.break_link || world_.random.Percent(world_.weather.broken_links))) {
      result = absl::UnavailableError("the connection was reset");
      call.suspect = pending_[(i + 1) % pending_.size()]->replica;
      ++broken;
    }
    Finish(world_, pending_[i], ring ? all_open : open_at(call), result);
  }
  if (broken > 0 && broken < pending_.size()) world_.Reach(Path::kPartialCollective);
  std::ranges::fill(pending_, nullptr);
}

void Group::FailPending() {
  if (!notices_leavers_) return;
  for (auto& call : pending_) {
    if (call == nullptr) continue;
    call->suspect = *leaver_;
    Finish(world_, std::exchange(call, nullptr), world_.now(),
           absl::UnavailableError("the connection was closed"));
  }
}

}  // namespace lightship::sim
