#pragma once

#include <cstdint>

#include "lib/base/clock.h"
#include "lightship/v1/record.pb.h"

// Reading a job's record.
namespace lightship::protocol {

// How the latest epoch ended, or null if it is still running or the job has had none.
const v1::PastEpoch* LatestEnding(const v1::JobRecord& record);

// How the given epoch ended, or null if it is still running or has been forgotten.
const v1::PastEpoch* FindEnding(const v1::JobRecord& record, uint64_t epoch);

inline const v1::Member& MemberAt(const v1::JobRecord& record, uint32_t index) {
  return record.members(static_cast<int>(index));
}

// How many members of the latest epoch, counted from the first, had the state when it ended.
uint32_t HoldersAtEnd(const v1::JobRecord& record);

// The most replicas that a job may have, and that a quorum may have apart from its hot spares.
uint32_t MostReplicas(const v1::Settings& settings);
uint32_t MostMembers(const v1::Settings& settings);

inline Duration HeartbeatTimeout(const v1::JobRecord& record) {
  return std::chrono::milliseconds(record.settings().heartbeat_timeout_ms());
}

inline Duration StragglerTimeout(const v1::JobRecord& record) {
  return std::chrono::milliseconds(record.settings().straggler_timeout_ms());
}

// Trainers of the first release have no such limit.
inline Duration RetryTimeout(const v1::JobRecord& record) {
  const uint64_t ms = record.settings().retry_timeout_ms();
  return ms == 0 ? Duration::max() : std::chrono::milliseconds(static_cast<int64_t>(ms));
}

inline Duration RestartGrace(const v1::JobRecord& record) {
  return std::chrono::milliseconds(record.settings().restart_grace_ms());
}

}  // namespace lightship::protocol
