#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/replica.h"
#include "lightship/v1/record.pb.h"

namespace lightship::protocol {

// The members of a job's latest epoch, and which of them have been lost. It outlives the epoch,
// since the next quorum waits for the survivors.
class Membership {
 public:
  struct Loss {
    enum class Kind : uint8_t {
      kClosed,    // A rank's stream was closed, which nearly always means that it died.
      kSilent,    // A rank did not answer. It may only have been out of reach.
      kCutOff,    // One of those two, when it and most other members had been silent.
      kExcluded,  // The lighthouse has reason to go on without it.
    };
    Kind kind = Kind::kExcluded;
    std::string why;
  };

  Membership() = default;
  // `replicas` has the roster's entry for each member in `record`. A member without one is lost.
  Membership(const v1::JobRecord& record, std::vector<Replica*> replicas);
  Membership(Membership&&) = default;
  Membership& operator=(Membership&&) = default;

  // Counts a member as lost. False if it was lost already, in which case the first reason stands.
  bool Lose(uint32_t index, Loss loss);

  // For a replica whose processes are being replaced. If it is a member, it must have been lost.
  void Remove(Replica& replica);

  // Tells the replicas that they are members no longer, before the next epoch starts.
  void Disband();

  // By index. An entry is null once other processes have taken that member's name.
  const std::vector<Replica*>& replicas() const { return replicas_; }
  // The member with this name, or null.
  Replica* Find(const std::string& name) const;

  // The indices of the lost members, each with the reason.
  const std::map<uint32_t, Loss>& losses() const { return losses_; }
  // Whether the losses seem to have a common cause: more than half of the first `count` members
  // have been lost, or one has been cut off.
  bool LostTogether(uint32_t count) const;
  // Whether this entry of the roster, which may be null, is a member that has not been lost.
  bool survives(const Replica* replica) const {
    return replica != nullptr && replica->member && !losses_.contains(*replica->member);
  }

 private:
  std::vector<Replica*> replicas_;
  std::map<uint32_t, Loss> losses_;
};

}  // namespace lightship::protocol
