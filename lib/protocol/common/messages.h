#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "lightship/v1/record.pb.h"
#include "lightship/v1/session.pb.h"

// Reading a job's record, and the messages that follow from it.
namespace lightship::protocol {

// The ending of an epoch, or null if it is running or forgotten.
const v1::PastEpoch* FindPast(const v1::JobRecord& record, uint64_t epoch);

// The steps committed once an epoch has committed `rounds` rounds.
uint64_t StepAfter(const v1::Plan& plan, uint64_t rounds);

// How many replicas a quorum may have.
uint32_t MostMembers(const v1::Settings& settings);

// What tells rank `rank` of a member of the record's epoch of its part.
v1::Quorum MakeQuorum(const v1::JobRecord& record, uint32_t index, uint32_t rank);

v1::Cause MakeCause(v1::Cause::Kind kind, const std::string& text);
v1::Dismissal MakeDismissal(v1::Dismissal::Kind kind);
v1::Dismissal MakeDismissal(const absl::Status& error);

v1::Redirect TryAgain(const std::string& reason);

// The error of a collective that was cancelled for this cause.
absl::Status StatusOf(const v1::Cause& cause);

// The epoch ended although nothing went wrong.
bool Benign(const v1::Cause& cause);

// Such as "b/0".
std::string RankName(const std::string& replica, uint32_t rank);

}  // namespace lightship::protocol
