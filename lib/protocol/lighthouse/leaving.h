#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/protocol/lighthouse/job_view.h"

// Whether a replica may leave its job, by a drain or a finish, without taking the job's state or
// its future with it. These functions change nothing.
namespace lightship::protocol {

// Who holds the job's state, if its latest epoch has ended as `ending` says. That need not be in
// the record yet.
class Holders {
 public:
  // Both arguments must outlive this.
  Holders(const JobView& job, const v1::PastEpoch& ending) : job_(job), ending_(ending) {}

  bool contains(const Replica& replica) const;

  // The draining replica that must stay for now, because it is the last with the state and another
  // is there to take it, or about to be. Null if there is none. A successor that is held back or
  // has yet to ask is waited for only until the keeper's leave_by. So is one that a new leader may
  // have yet to hear from.
  const Replica* FindKeeper() const;
  bool HasSuccessor() const;
  // Whether some replica that could take the state from the keeper asks to join, or has joined.
  bool SuccessorIsReady(bool even_if_held) const;

 private:
  bool MayTakeOver(const Replica& replica) const;

  const JobView& job_;
  const v1::PastEpoch& ending_;
};

// The ending that the job's latest epoch has, or would have if it were aborted now.
v1::PastEpoch EndingSoFar(const JobView& job);

// The running epoch should end with the commit that is due, so that a member can drain.
bool DrainIsDue(const JobView& job);

// Says what is lost if these replicas leave, or returns an empty string if the state stays. With
// `drained`, they have asked to drain, and so the last of them can hand the state over first.
std::string DescribeStateLost(const JobView& job, const std::vector<Replica*>& leavers,
                              bool drained);

// What it means for the job that a rank has closed after its last step.
struct Finish {
  enum class Kind : uint8_t {
    kNothing,    // It has not, or it lacks the latest state.
    kUndecided,  // Some holder has yet to say where its loop ends.
    kCompletes,  // The job is complete.
    kStale,      // Its loop is shorter than a holder's, so it alone leaves.
  };
  Kind kind = Kind::kNothing;
  std::string text;  // For kStale, with both values.
};
Finish JudgeFinish(const JobView& job, RankRef rank);

}  // namespace lightship::protocol
