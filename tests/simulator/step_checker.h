#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "lightship/v1/session.pb.h"
#include "tests/simulator/history.h"
#include "tests/simulator/model.h"

namespace lightship::sim {

// One rank in one round. The round is the trainer's own count.
struct Attempt {
  const Process& rank;
  const v1::Quorum& quorum;
  uint32_t lane = 0;
  uint64_t round = 0;
};

// Holds what the trainers of one job see and do against the promises.
class StepChecker {
 public:
  StepChecker(History& history, const v1::Settings& settings)
      : history_(history), settings_(settings) {}

  void OnRound(const Attempt& attempt, std::vector<uint64_t> batches);
  void OnHealed(const Attempt& attempt);
  // The rank gives up the state that it had, and begins to roll.
  void OnRolling(const Attempt& attempt);
  // What the rank computed in this round is of no use in a retry.
  void OnSpoiled(const Attempt& attempt);
  // The rank is about to vote with this model, of which it may have hashed all or a sample.
  void OnVoting(const Attempt& attempt, const Model& model, bool hashed, bool sample);
  // A vote leaves the rank, perhaps not for the first time.
  void OnVote(const Attempt& attempt, bool yes);
  void OnVerdict(const Attempt& attempt, bool commit, bool forgotten);
  // The rank has committed a step, for which each voter has added 1 to the only metric.
  void OnMetrics(const Attempt& attempt, const std::vector<v1::Metric>& metrics);
  // After a commit, the rank has started the epoch's next round, or has asked for a new epoch.
  void OnWentOn(const Attempt& attempt, bool went_on);

  // The rank was told to commit, and has no result from the step's reduction.
  void OnNothingToApply(const Attempt& attempt, bool skipped);
  // The model is about to get an update from these batches.
  void OnUpdate(const Attempt& attempt, const Model& model, std::vector<uint64_t> batches);
  void OnState(const Process& rank, uint32_t lane, const v1::Position& position,
               const Model& model);
  void OnLedger(const Process& rank, const v1::Ledger& ledger, const Model& model);

  // The rank uses its model as only a holder may. `how` continues a sentence that names the rank.
  void OnUsedAsWhole(const Process& rank, const Model& model, const char* how);

  // The rank has entered an epoch as a holder, which it is not.
  void OnNamedWithoutState(const Attempt& attempt, bool refused);

  void OnBitFlipped() { bit_flipped_ = true; }
  // `restarted` says whether any process of the rank's replica has been replaced.
  void OnError(const Process& rank, const absl::Status& error, bool restarted);
  // A trainer of the first release has started, which passes no metrics on to a new lighthouse.
  void OnReleasedTrainer() { any_released_ = true; }
  // Some rank has run other collectives than its peers.
  void OnOddCollective() { ++odd_collectives_; }

  bool wiped() const { return history_.wiped; }

 private:
  struct Voter {
    std::optional<bool> vote;
    uint64_t flips = 0;
    bool hashed = false;
    bool sample = false;
    bool spoiled = false;
  };

  struct Round {
    std::vector<Voter> voters;  // By member, and then lane.
    const Process* committed = nullptr;
    const Process* refused = nullptr;
    const Process* went_on = nullptr;
    const Process* stopped = nullptr;
  };

  // A rank's latest attempt at a step, until that step commits or the rank is healed.
  struct Work {
    History::Key epoch;
    uint64_t round = 0;
    uint64_t lineage = 0;
    uint64_t step = 0;
    uint32_t member = 0;
    std::vector<uint64_t> batches;
  };

  struct Shard {
    uint64_t chain = 0;
    const Process* rank = nullptr;
  };

  Round& RoundOf(const Attempt& attempt);
  Voter& VoterOf(const Attempt& attempt);
  void CheckRetry(const Attempt& attempt, const std::vector<uint64_t>& batches);
  void CheckCommit(const Attempt& attempt, History::Epoch& epoch);
  void CheckAudit(const Attempt& attempt);

  History& history_;
  const v1::Settings& settings_;
  std::map<std::pair<History::Key, uint64_t>, Round> rounds_;
  std::map<const Process*, Work> work_;
  std::map<const Process*, uint64_t> last_epoch_;
  // By lineage, step and lane.
  std::map<std::tuple<uint64_t, uint64_t, uint32_t>, Shard> shards_;
  // By lineage and step, since all lanes must agree.
  std::map<std::pair<uint64_t, uint64_t>, std::vector<uint64_t>> updates_;
  bool bit_flipped_ = false;
  bool rolled_ = false;
  bool any_released_ = false;
  uint32_t odd_collectives_ = 0;
};

}  // namespace lightship::sim
