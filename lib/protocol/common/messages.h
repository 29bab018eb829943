#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lightship/v1/session.pb.h"

// Building and reading the parts of messages that both sides use.
namespace lightship::protocol {

// How many steps the job has committed once this epoch has committed `rounds` rounds.
uint64_t StepAfter(const v1::Plan& plan, uint64_t rounds);

// What a member does in its epoch. The members are in this order.
enum class Part : uint8_t { kContributor, kSpare, kHealer, kRolling };
Part PartOf(const v1::Plan& plan, uint32_t index);

// How many members, counted from the first, have the state once the epoch has committed `rounds`.
uint32_t HoldersAfter(const v1::Plan& plan, uint64_t rounds);

// These cut the text to its limit, and escape what is not printable.
v1::Cause MakeCause(v1::Cause::Kind kind, const std::string& text);
v1::Dismissal MakeDismissal(v1::Dismissal::Kind kind);
v1::Dismissal MakeDismissal(const absl::Status& error);

// Builds a Redirect that names no other address, so that the rank just tries again.
v1::Redirect TryAgain(const std::string& reason);

// The error that a collective gets when it is cancelled for this cause.
absl::Status StatusOf(const v1::Cause& cause);

// Whether an epoch that ends for this cause ends with nothing having gone wrong.
bool Benign(const v1::Cause& cause);

// How long a rank waits for a peer's data port to answer.
Duration ConnectTimeout(const v1::Settings& settings);

// Names a rank as messages do, such as "b/0".
std::string RankName(const std::string& replica, uint32_t rank);

}  // namespace lightship::protocol
