#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "lib/protocol/common/merged_report.h"
#include "lightship/v1/record.pb.h"
#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// The votes on the open round of one epoch. It outlives connections: a vote stays cast when its
// rank is lost.
class Ballot {
 public:
  struct Refusal {
    uint32_t member = 0;
    uint32_t rank = 0;
    v1::Vote vote;
  };

  // Counts for the latest epoch in `record`, which must outlive this and start no other meanwhile.
  explicit Ballot(const v1::JobRecord& record);

  // Takes the report of a member's rank that is in this epoch, or has yet to enter it.
  void Record(uint32_t member, uint32_t rank, const std::shared_ptr<const v1::Report>& report,
              uint32_t place);

  // Commits the open round.
  void Advance() { Open(round_ + 1); }

  // The open round, which is also the number committed.
  uint64_t round() const { return round_; }
  uint32_t lanes() const { return lanes_; }

  bool all_reported() const { return reported_ == voters_.size(); }
  bool whole_reported(uint32_t member) const { return reported_of_[member] == lanes_; }
  bool all_yes() const { return yes_ == voters_.size(); }
  bool reporters_all_yes() const { return yes_ == reported_; }
  // Some yes has a hash of the state.
  bool hashed() const { return hashed_; }
  const std::optional<Refusal>& first_no() const { return first_no_; }

  // The report that carried a rank's yes, or null.
  const v1::Report* yes(uint32_t member, uint32_t rank) const {
    return voters_[member * lanes_ + rank].yes.get();
  }

  // The rank's own numbers in that report, which there must be.
  OwnFigures figures(uint32_t member, uint32_t rank) const {
    const Voter& voter = voters_[member * lanes_ + rank];
    return {*voter.yes, voter.place};
  }

  // Returns the cause if two ranks that voted yes did not run the same collectives.
  std::optional<v1::Cause> Mismatch() const;

  std::vector<v1::Metric> Metrics() const;

 private:
  struct Voter {
    bool reported = false;
    bool voted = false;
    uint32_t place = 0;
    std::shared_ptr<const v1::Report> yes;
  };

  void Open(uint64_t round);

  const v1::JobRecord& record_;
  uint32_t lanes_;
  uint64_t round_ = 0;
  std::vector<Voter> voters_;
  std::vector<uint32_t> reported_of_;
  size_t reported_ = 0;
  size_t yes_ = 0;
  bool hashed_ = false;
  std::optional<Refusal> first_no_;
};

}  // namespace lightship::protocol
