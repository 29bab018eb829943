#include "tests/simulator/offer.h"

#include <utility>

namespace lightship::sim {

Offer::Offer(World& world)
    : world_(world), notices_leavers_(world.random.Percent(world.reset_connections)) {}

void Offer::Make(const Process& donor, uint64_t round, const Model& model) {
  if (leaver_) return;
  donor_ = &donor;
  round_ = round;
  model_ = &model;
  Answer();
}

void Offer::Close(const std::string& replica) {
  Withdraw();
  leaver_ = replica;
  Answer();
}

void Offer::Fetch(const std::shared_ptr<Call>& call) {
  waiting_.push_back(call);
  Answer();
}

const Model* Offer::Peek(const Process& joiner, uint64_t round) const {
  if (model_ == nullptr || round_ != round || !donor_->alive()) return nullptr;
  const Machines there = donor_->machine() & ~joiner.machine();
  const bool open = world_.OpenAt(there, joiner.machine(), Traffic::kLargeData) <= world_.now();
  return open ? model_ : nullptr;
}

void Offer::Answer() {
  if (leaver_ ? !notices_leavers_ : model_ == nullptr || round_ != 0 || !donor_->alive()) return;
  for (const std::shared_ptr<Call>& call : std::exchange(waiting_, {})) {
    if (leaver_ || world_.random.Percent(world_.weather.broken_links)) {
      Finish(world_, call, world_.now(), absl::UnavailableError("the connection was closed"));
      continue;
    }
    call->model = *model_;
    const Machines here = call->caller->machine();
    Finish(world_, call, world_.OpenAt(donor_->machine() & ~here, here, Traffic::kLargeData),
           absl::OkStatus());
  }
}

}  // namespace lightship::sim
