#include "lib/protocol/common/formats.h"

#include <xxhash.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/limits.h"
#include "lib/protocol/common/validate.h"

namespace lightship::protocol {
namespace {

// Four letters, a version byte, the message, and a checksum of all that. Protobuf alone would
// take a record that was cut short for a whole one.
constexpr size_t kHeaderBytes = 5;
constexpr size_t kChecksumBytes = sizeof(XXH64_canonical_t);
constexpr int kFirstVersion = 1;
// A job record has this version if any of its members has `births`, and otherwise the first.
constexpr int kVersionWithBirths = 2;

constexpr const char* kJobMagic = "LSJR";
constexpr const char* kLeaderMagic = "LSLR";
constexpr const char* kProgressMagic = "LSSP";

std::string Checksum(absl::string_view bytes) {
  XXH64_canonical_t big_endian;
  XXH64_canonicalFromHash(&big_endian, XXH3_64bits(bytes.data(), bytes.size()));
  return {std::begin(big_endian.digest), std::end(big_endian.digest)};
}

std::string Seal(const char* magic, const google::protobuf::MessageLite& message,
                 int version = kFirstVersion) {
  std::string bytes = magic;
  bytes.push_back(static_cast<char>(version));
  bytes += message.SerializeAsString();
  return bytes + Checksum(bytes);
}

absl::Status Damaged(absl::string_view how) {
  return absl::DataLossError(absl::StrCat("it is damaged (", how, ")"));
}

absl::Status Unseal(const char* magic, absl::string_view bytes,
                    google::protobuf::MessageLite& message, int latest = kFirstVersion) {
  if (bytes.size() < kHeaderBytes + kChecksumBytes) return Damaged("too short");
  if (!absl::StartsWith(bytes, magic)) return Damaged("not in this format");
  absl::string_view body = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (!absl::EndsWith(bytes, Checksum(body))) return Damaged("wrong checksum");
  const int version = static_cast<unsigned char>(bytes[kHeaderBytes - 1]);
  if (version > latest) {
    return absl::FailedPreconditionError(
        absl::StrCat("it has format version ", version, " and this release reads up to ", latest,
                     ", so it needs a later release of Lightship"));
  }
  body.remove_prefix(kHeaderBytes);
  if (!message.ParseFromArray(body.data(), static_cast<int>(body.size()))) {
    return Damaged("cannot be parsed");
  }
  return absl::OkStatus();
}

bool HasBirths(const v1::JobRecord& record) {
  const auto any = [](const auto& members) {
    return !members.empty() && !members[0].births().empty();
  };
  return any(record.members()) || any(record.prepared().members()) ||
         std::ranges::any_of(record.past(),
                             [&](const auto& past) { return any(past.unclaimed()); });
}

void ExpandBirths(google::protobuf::RepeatedPtrField<v1::Member>& members) {
  for (v1::Member& member : members) {
    uint64_t birth = 0;
    for (const int64_t difference : member.births()) {
      member.add_ranks()->set_birth(birth += static_cast<uint64_t>(difference));
    }
    member.clear_births();
  }
}

std::string Slug(absl::string_view name, size_t limit) {
  std::string slug = absl::AsciiStrToLower(name.substr(0, limit));
  for (char& c : slug) {
    if (!absl::ascii_isalnum(c)) c = '-';
  }
  return slug;
}

}  // namespace

std::string JobKey(const JobId& id) {
  const std::string both = id.job + '\0' + id.run_id;
  return absl::StrCat("job-", Slug(id.job, 24), id.run_id.empty() ? "" : "-", Slug(id.run_id, 16),
                      "-", absl::Hex(XXH3_64bits(both.data(), both.size()), absl::kZeroPad16));
}

std::string Encode(const v1::JobRecord& record) {
  return Seal(kJobMagic, record, HasBirths(record) ? kVersionWithBirths : kFirstVersion);
}
std::string Encode(const v1::LeaderRecord& record) { return Seal(kLeaderMagic, record); }
std::string Encode(const v1::SavedProgress& progress) { return Seal(kProgressMagic, progress); }

absl::StatusOr<v1::JobRecord> DecodeJobRecord(absl::string_view bytes) {
  v1::JobRecord record;
  RETURN_IF_ERROR(Unseal(kJobMagic, bytes, record, kVersionWithBirths));
  ExpandBirths(*record.mutable_members());
  if (record.has_prepared()) ExpandBirths(*record.mutable_prepared()->mutable_members());
  for (v1::PastEpoch& past : *record.mutable_past()) ExpandBirths(*past.mutable_unclaimed());
  if (const absl::Status valid = Validate(record); !valid.ok()) return Damaged(valid.message());
  return record;
}

absl::StatusOr<v1::LeaderRecord> DecodeLeaderRecord(absl::string_view bytes) {
  v1::LeaderRecord record;
  RETURN_IF_ERROR(Unseal(kLeaderMagic, bytes, record));
  if (record.term() > kMaxTerm || std::cmp_greater(record.lease_ms(), kMaxTimeout.count())) {
    return Damaged("bad term or lease");
  }
  return record;
}

absl::StatusOr<v1::SavedProgress> DecodeSavedProgress(absl::string_view bytes) {
  v1::SavedProgress progress;
  RETURN_IF_ERROR(Unseal(kProgressMagic, bytes, progress));
  if (progress.step() >= kMaxCount || !Validate(progress.ledger()).ok()) {
    return Damaged("bad step or batch ledger");
  }
  return progress;
}

}  // namespace lightship::protocol
