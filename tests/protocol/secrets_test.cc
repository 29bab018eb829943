// Stories of jobs with `encrypt`, whose secrets only the leader knows.

#include "lib/protocol/common/formats.h"
#include "tests/protocol/story.h"

namespace lightship::sim {
namespace {

class Secrets : public Story {
 protected:
  Secrets() {
    settings().set_encrypt(true);
    spec().joining.overlapped = true;
    spec().compute = 1s;
  }

  std::string stored() { return cluster_.store().Peek(job_key()); }
  std::string secret(const std::string& replica) {
    return trainer(replica).rank().quorum().secret();
  }
};

TEST_F(Secrets, NeitherAnEpochsNorAPreparedOnesIsStored) {
  Train({"a", "b"});
  Start({"c"});
  RunUntil([&] { return protocol::DecodeJobRecord(stored())->has_prepared(); },
           "a prepared change");
  const std::string while_prepared = stored();
  const std::string first = secret("a");
  RunUntil([&] { return plan("c").epoch() > 0; }, "c's first epoch");
  for (const std::string& each : {first, secret("c")}) {
    EXPECT_EQ(each.size(), 64);
    EXPECT_THAT(while_prepared + stored(), testing::Not(testing::HasSubstr(each)));
  }
}

TEST_F(Secrets, AFailoverCostsNoAbortOnceAllHaveTheSecret) {
  Train({"a", "b"});
  const uint64_t epoch = plan("a").epoch();
  cluster_.StartLighthouse();
  RunUntilCommitBy({"a", "b"});
  RunUntilCommitBy({"a", "b"});
  EXPECT_EQ(plan("a").epoch(), epoch);
}

TEST_F(Secrets, ANewLighthouseEndsAnEpochThatARankHasYetToHearOf) {
  Train({"a", "b"});
  const uint64_t epoch = plan("a").epoch();
  const uint64_t lineage = plan("a").lineage();
  trainer("a").quirks().vetoes = 1;
  RunUntil([&] { return protocol::DecodeJobRecord(stored())->plan().epoch() > epoch; },
           "the next epoch to be stored", 10us);
  cluster_.StartLighthouse();
  RunUntilCommitBy({"a", "b"});
  EXPECT_TRUE(world_.reached[static_cast<size_t>(Path::kSecretLost)]);
  EXPECT_EQ(plan("b").epoch(), epoch + 2);
  EXPECT_EQ(plan("b").lineage(), lineage);
}

}  // namespace
}  // namespace lightship::sim
