#include "tests/simulator/job.h"

#include <utility>

#include "lib/protocol/common/capabilities.h"
#include "lib/protocol/common/limits.h"

namespace lightship::sim {

Job::Job(World& world, Network& network, DataPlane& data, History& history, JobSpec spec,
         std::function<Placement()> place)
    : world_(world),
      network_(network),
      data_(data),
      history_(history),
      spec_(std::move(spec)),
      place_(std::move(place)),
      checker_(history, spec_.settings) {}

Job::Replica& Job::Start(const std::string& name, size_t age) {
  Replica& replica = replicas_[name];
  const uint32_t lanes = spec_.settings.ranks_per_replica();
  replica.name = name;
  replica.ranks.resize(lanes);
  while (replica.placements.size() < lanes) replica.placements.push_back(place_());
  replica.generation = world_.random.Next();
  replica.joining = spec_.mixed ? DrawJoining(world_.random) : spec_.joining;
  replica.checkpoint.clear();
  if (age < checkpoints_.size()) replica.checkpoint = checkpoints_[checkpoints_.size() - 1 - age];
  for (uint32_t rank = 0; rank < lanes; ++rank) StartRank(replica, rank);
  return replica;
}

void Job::StartRank(Replica& replica, uint32_t rank) {
  Trainer::Launch launch{.spec = spec_,
                         .flaw = replica.flaw,
                         .joining = replica.joining,
                         .placement = replica.placements[rank],
                         .generation = replica.generation,
                         .on_checkpoint = [this](Trainer& trainer) { Save(trainer); },
                         .on_exit = [this](Trainer& trainer) { on_exit(trainer); },
                         .find =
                             [this](const std::string& address) {
                               const auto found = by_address_.find(address);
                               return found != by_address_.end() ? found->second : nullptr;
                             }};
  if (!replica.checkpoint.empty()) launch.checkpoint = replica.checkpoint[rank];
  v1::Hello& hello = launch.identity;
  hello.set_protocol_version(protocol::kProtocolVersion);
  hello.set_job(spec_.job);
  hello.set_run_id(spec_.run_id);
  hello.set_replica(replica.name);
  hello.set_rank(rank);
  hello.set_node(absl::StrCat(replica.name, "-", rank));
  hello.mutable_endpoint()->set_incarnation(world_.random.Next() | 1);
  hello.mutable_endpoint()->set_address(
      absl::StrCat(replica.name, "/", rank, "#", trainers_.size()));
  *hello.mutable_settings() = spec_.settings;
  hello.set_overlapped_heal(replica.joining.overlapped);
  hello.set_rolling_heal(replica.joining.rolling);
  hello.set_hot_spare(replica.joining.hot_spare);
  if (replica.joining.chunks) {
    hello.mutable_capabilities()->add_offers(protocol::kChunksCapability);
    hello.mutable_capabilities()->add_offers(protocol::kQuickChangeCapability);
    hello.mutable_capabilities()->add_offers(protocol::kStripesCapability);
    hello.mutable_capabilities()->add_offers(protocol::kSharedQuorumCapability);
  } else {
    checker_.OnReleasedTrainer();
  }
  if (spec_.tests_links) hello.mutable_capabilities()->add_offers(protocol::kLinkTestCapability);
  const std::string address = hello.endpoint().address();
  ++replica.launches;
  replica.ranks[rank] = by_address_[address] =
      &trainers_.emplace_back(world_, network_, data_, checker_, std::move(launch));
}

// A checkpoint counts once every lane has written its shard.
void Job::Save(const Trainer& trainer) {
  const v1::Position& position = trainer.rank().position();
  auto& shards = unfinished_[{position.lineage(), position.step()}];
  const bool added =
      shards.try_emplace(trainer.lane(), Checkpoint{trainer.rank().Save(), trainer.model()}).second;
  if (!added || shards.size() < spec_.settings.ranks_per_replica()) return;
  std::vector<Checkpoint>& whole = checkpoints_.emplace_back();
  for (const auto& [lane, shard] : shards) whole.push_back(shard);
}

}  // namespace lightship::sim
