// The files in fixtures/ are what each version stored. Users have such bytes, so never change them:
// add files for a new version.

#include "lib/protocol/common/formats.h"

#include <google/protobuf/text_format.h>
#include <xxhash.h>

#include <fstream>
#include <iterator>
#include <string>

#include "lightship/v1/status.pb.h"
#include "tests/support/status_matchers.h"

namespace lightship::protocol {
namespace {

using absl::StatusCode;
using test::Fails;

std::string Fixture(const std::string& name) {
  std::ifstream file(std::string(LIGHTSHIP_FIXTURES) + "/" + name, std::ios::binary);
  EXPECT_TRUE(file.is_open()) << name;
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string WithVersion(std::string bytes, char version) {
  XXH64_canonical_t checksum;
  bytes.resize(bytes.size() - sizeof checksum);
  bytes[4] = version;
  XXH64_canonicalFromHash(&checksum, XXH3_64bits(bytes.data(), bytes.size()));
  return bytes.append(std::begin(checksum.digest), std::end(checksum.digest));
}

struct JobRecord {
  static constexpr const char* kFile = "job_record.v1";
  static constexpr auto Decode = DecodeJobRecord;
};
struct LeaderRecord {
  static constexpr const char* kFile = "leader_record.v1";
  static constexpr auto Decode = DecodeLeaderRecord;
};
struct JobRecordWithEvents : JobRecord {
  static constexpr const char* kFile = "job_record.v1-events";
};
struct LargeJobRecord : JobRecord {
  static constexpr const char* kFile = "job_record.v2";
};
struct LeaderRecordWithOrders : LeaderRecord {
  static constexpr const char* kFile = "leader_record.v1-orders";
};
struct SavedProgress {
  static constexpr const char* kFile = "saved_progress.v1";
  static constexpr auto Decode = DecodeSavedProgress;
};

template <typename Format>
class Formats : public testing::Test {
 protected:
  std::string bytes_ = Fixture(std::string(Format::kFile) + ".bin");
};
using AllFormats = testing::Types<JobRecord, LeaderRecord, JobRecordWithEvents, LargeJobRecord,
                                  LeaderRecordWithOrders, SavedProgress>;
TYPED_TEST_SUITE(Formats, AllFormats);

TYPED_TEST(Formats, ASampleKeepsItsMeaning) {
  ASSERT_OK_AND_ASSIGN(const auto decoded, TypeParam::Decode(this->bytes_));
  auto expected = decoded;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
      Fixture(std::string(TypeParam::kFile) + ".txtpb"), &expected));
  EXPECT_EQ(decoded.DebugString(), expected.DebugString());
  ASSERT_OK_AND_ASSIGN(const auto again, TypeParam::Decode(Encode(decoded)));
  EXPECT_EQ(again.DebugString(), expected.DebugString());
}

TYPED_TEST(Formats, AnyCutOrChangedByteIsNoticed) {
  for (size_t i = 0; i < this->bytes_.size(); ++i) {
    std::string changed = this->bytes_;
    changed[i] ^= 1;
    EXPECT_THAT(TypeParam::Decode(changed), Fails(StatusCode::kDataLoss, "damaged")) << i;
    EXPECT_THAT(TypeParam::Decode(this->bytes_.substr(0, i)),
                Fails(StatusCode::kDataLoss, "damaged"))
        << i;
  }
}

TYPED_TEST(Formats, ALaterVersionAsksForALaterRelease) {
  EXPECT_THAT(TypeParam::Decode(WithVersion(this->bytes_, 3)),
              Fails(StatusCode::kFailedPrecondition, "later release"));
}

TEST(Format, AStoredEventKeepsItsMeaning) {
  ASSERT_OK_AND_ASSIGN(const auto record, DecodeJobRecord(Fixture("job_record.v1-events.bin")));
  v1::Event event;
  ASSERT_TRUE(event.ParseFromString(record.events(0)));
  EXPECT_EQ(event.kind(), v1::Event::KIND_LOST);
  EXPECT_EQ(event.text(), "b/0 died or left");
  EXPECT_EQ(event.cost_seconds(), 0.25);
  EXPECT_EQ(event.key(), 77);
}

TEST(Format, OneIsNotTakenForAnother) {
  EXPECT_THAT(DecodeSavedProgress(Fixture("leader_record.v1.bin")),
              Fails(StatusCode::kDataLoss, "not in this format"));
}

TEST(Format, AWholeRecordThatMakesNoSenseIsRefused) {
  ASSERT_OK_AND_ASSIGN(v1::JobRecord record, DecodeJobRecord(Fixture("job_record.v1.bin")));
  record.mutable_members(1)->set_donor(7);
  EXPECT_THAT(DecodeJobRecord(Encode(record)), Fails(StatusCode::kDataLoss, "bad member"));
}

// A job whose key changed would lose its record in an upgrade.
TEST(JobKey, StaysTheSame) {
  EXPECT_EQ(JobKey({"Demo job", "run-7"}), "job-demo-job-run-7-f0d9266e04281b12");
}

TEST(JobKey, FitsAnyStoreAndTellsSimilarNamesApart) {
  EXPECT_THAT(JobKey({"../" + std::string(97, 'X'), std::string(100, '/')}),
              testing::MatchesRegex("[a-z0-9-]{1,63}"));
  EXPECT_NE(JobKey({"a-b", ""}), JobKey({"a", "b"}));
  EXPECT_NE(JobKey({"a", ""}), JobKey({"A", ""}));
}

}  // namespace
}  // namespace lightship::protocol
