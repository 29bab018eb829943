#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lib/protocol/common/effects.h"
#include "lightship/v1/record.pb.h"

// The stored formats of docs/formats.md. Decoding gives DataLoss for damaged bytes, and
// FailedPrecondition for those of a later release.
namespace lightship::protocol {

inline constexpr const char* kLeaderKey = "leader";
// Holds a LeaderRecord with nothing but `standbys`.
inline constexpr const char* kStandbysKey = "standbys";

// The store's key for a job: its names, as far as a key can hold them, and their hash.
std::string JobKey(const JobId& id);

std::string Encode(const v1::JobRecord& record);
std::string Encode(const v1::LeaderRecord& record);
std::string Encode(const v1::SavedProgress& progress);

absl::StatusOr<v1::JobRecord> DecodeJobRecord(absl::string_view bytes);
absl::StatusOr<v1::LeaderRecord> DecodeLeaderRecord(absl::string_view bytes);
absl::StatusOr<v1::SavedProgress> DecodeSavedProgress(absl::string_view bytes);

}  // namespace lightship::protocol
