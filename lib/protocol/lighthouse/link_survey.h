#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/replica.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// One test of the links among some replicas. In each lane, the ranks that would be neighbours in a
// quorum send each other large packets, and the survey works out whom the failed links point to.
// A link counts as sound unless both its ends have answered.
class LinkSurvey {
 public:
  struct Entrant {
    const Replica* replica = nullptr;
    bool trusted = false;  // Its links to other trusted ones are not tested, and it is not blamed.
    bool has_state = false;  // The last of those with the job's state is not blamed.
  };

  struct Result {
    struct Culprit {
      std::string replica;
      std::string peers;  // Those that it cannot exchange data with, such as "a and b".
      std::string error;
    };
    std::vector<std::string> tested;  // All that took part, the culprits too.
    std::vector<Culprit> culprits;    // Without these few, no link has failed.
    // The rest are no majority and none is trusted, so the fault may lie with the whole network.
    bool split = false;
  };

  // Of the two ends of a failed link, the later entrant is blamed unless the other has more.
  // With `time_for_nccl`, members that use NCCL also try that, and have so much longer. It takes a
  // communicator for each link, so only neighbours in a ring do.
  LinkSurvey(uint64_t id, const std::vector<Entrant>& entrants, Time deadline,
             std::optional<Duration> time_for_nccl = std::nullopt);

  // The test that the rank has yet to answer, if any.
  std::optional<v1::LinkTest> TestFor(const Replica& replica, uint32_t rank) const;
  void OnResult(RankRef rank, const v1::LinkResult& result);
  // The rank will not answer.
  void OnDeath(RankRef rank);

  bool done(Time now) const { return awaited_ == 0 || now >= deadline_; }
  // Leaves out the entrants whose names other processes have taken in `replicas`.
  Result Conclude(const std::map<std::string, Replica>& replicas) const;

 private:
  struct Lane {
    v1::Endpoint endpoint;
    bool awaited = false;
    std::optional<v1::LinkResult> result;
  };
  struct Party {
    std::string name;
    bool trusted = false;
    bool has_state = false;
    std::vector<Lane> lanes;
    std::vector<uint32_t> partners;
    bool tries_nccl = false;
  };

  // The party's index, if this process is one of its ranks.
  std::optional<uint32_t> Find(const Replica& replica, uint32_t rank) const;
  uint32_t NcclTurn(uint32_t one, uint32_t other) const;
  Lane* TakeAwaited(RankRef rank);
  std::optional<uint32_t> FindWorst(const std::vector<std::set<uint32_t>>& failed,
                                    size_t with_state) const;

  uint64_t id_;
  Time deadline_;
  std::vector<Party> parties_;
  std::map<std::string, uint32_t> indices_;
  size_t awaited_ = 0;
};

}  // namespace lightship::protocol
