#include "client/src/state/manifest.h"

#include <random>
#include <string>

#include "tests/support/status_matchers.h"

namespace lightship::client {
namespace {

using test::Fails;

Manifest Sample() {
  return {{"a", {}},
          {"b", {12, {{"mean", DataType::kFloat64, 3}, {"none", DataType::kBool, 0}}}},
          {"c", {0, {{"", DataType::kFloat16, uint64_t{1} << 33}}}}};
}

TEST(Manifest, ReadsBackWhatItWrites) {
  EXPECT_EQ(DecodeManifest(EncodeManifest(Sample()).value()).value(), Sample());
  EXPECT_EQ(DecodeManifest(EncodeManifest({}).value()).value(), Manifest());
  EXPECT_EQ(ContentBytes(Sample()).value(), 12 + 24 + (uint64_t{1} << 34));
}

TEST(Manifest, RefusesAnyOtherLength) {
  const std::string bytes = EncodeManifest(Sample()).value();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(DecodeManifest(bytes.substr(0, size)),
                Fails(absl::StatusCode::kInvalidArgument, "malformed"))
        << size;
  }
  EXPECT_THAT(DecodeManifest(bytes + '\0'), Fails(absl::StatusCode::kInvalidArgument, "malformed"));
}

TEST(Manifest, RefusesAbsurdCountsAndSizes) {
  const std::string bytes = EncodeManifest({{"a", {0, {{"", DataType::kInt64, 1}}}}}).value();
  const auto saturated = [&](size_t offset, size_t size) {
    return DecodeManifest(std::string(bytes).replace(offset, size, size, '\xff'));
  };
  EXPECT_THAT(saturated(0, 4),
              Fails(absl::StatusCode::kInvalidArgument, "malformed"));  // The count of states.
  EXPECT_THAT(saturated(4, 2),
              Fails(absl::StatusCode::kInvalidArgument, "malformed"));  // A name's length.
  EXPECT_THAT(saturated(6, 1), Fails(absl::StatusCode::kInvalidArgument, "cannot name state"));
  EXPECT_THAT(saturated(7, 4), Fails(absl::StatusCode::kInvalidArgument, "the limit is 64 MiB"));
  EXPECT_THAT(saturated(11, 4),
              Fails(absl::StatusCode::kInvalidArgument, "malformed"));  // The count of tensors.
  EXPECT_THAT(saturated(17, 1), Fails(absl::StatusCode::kInvalidArgument, "unknown type"));
  EXPECT_THAT(saturated(18, 8), Fails(absl::StatusCode::kInvalidArgument, "at most 64 TiB"));
}

TEST(Manifest, RefusesARepeatedName) {
  std::string bytes = EncodeManifest({{"a", {}}, {"b", {}}}).value();
  bytes[bytes.find('b')] = 'a';
  EXPECT_THAT(DecodeManifest(bytes), Fails(absl::StatusCode::kInvalidArgument, "malformed"));
}

TEST(Manifest, WritesNothingPastItsLimits) {
  const TensorLayout half = {"", DataType::kUInt8, kMaxContentBytes / 2};
  EXPECT_OK(EncodeManifest({{"a", {0, {half, half}}}}));
  EXPECT_THAT(EncodeManifest({{"a", {1, {half, half}}}}),
              Fails(absl::StatusCode::kInvalidArgument, "at most 64 TiB"));
  EXPECT_THAT(EncodeManifest({{"a", {0, {{std::string(kMaxTensorNameBytes + 1, 'x')}}}}}),
              Fails(absl::StatusCode::kInvalidArgument, "too long"));
  Manifest many;
  many["a"].tensors.resize(kMaxTensors + 1);
  EXPECT_THAT(EncodeManifest(many),
              Fails(absl::StatusCode::kInvalidArgument, "join small tensors"));
}

TEST(Manifest, WhateverItAcceptsItWouldHaveWritten) {
  const std::string original = EncodeManifest(Sample()).value();
  std::minstd_rand random(1);
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string bytes = original;
    for (int i = 0; i <= round % 3; ++i) {
      const size_t at = random() % bytes.size();
      bytes[at] = static_cast<char>(random());
    }
    const absl::StatusOr<Manifest> manifest = DecodeManifest(bytes);
    if (!manifest.ok()) continue;
    ++accepted;
    ASSERT_EQ(EncodeManifest(*manifest).value(), bytes) << "round " << round;
  }
  EXPECT_GT(accepted, 0);
}

TEST(Manifest, TheHeaderIsVersionedAndBounded) {
  const std::string header = EncodeHeader("12345");
  ASSERT_EQ(header.size(), kHeaderBytes);
  EXPECT_EQ(DecodeHeader(header).value().manifest_bytes, 5);
  const auto with = [&](size_t at, char byte) {
    return DecodeHeader(std::string(header).replace(at, 1, 1, byte));
  };
  EXPECT_THAT(with(0, 'x'), Fails(absl::StatusCode::kInvalidArgument, "malformed"));
  EXPECT_THAT(with(4, 2),
              Fails(absl::StatusCode::kInvalidArgument, "format 2 and this rank reads format 1"));
  EXPECT_THAT(with(8, 0x7f), Fails(absl::StatusCode::kInvalidArgument, "malformed"));
  EXPECT_THAT(DecodeHeader(header.substr(0, 9)),
              Fails(absl::StatusCode::kInvalidArgument, "malformed"));
}

}  // namespace
}  // namespace lightship::client
