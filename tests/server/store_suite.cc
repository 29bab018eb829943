#include "tests/server/store_suite.h"

#include <set>
#include <thread>

#include "tests/support/status_matchers.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Require;
using testing::ElementsAre;
using testing::IsEmpty;

TEST_P(StoreTest, AMissingKeyHasTheEmptyVersion) {
  EXPECT_EQ(Get("a").version, "");
  EXPECT_EQ(Get("a").value, "");
}

TEST_P(StoreTest, ValuesComeBackByteForByte) {
  std::string version;
  for (const std::string& value :
       {std::string(), std::string("\0\xff\n two\n", 8), std::string(900'000, '\x80')}) {
    version = Put("a", version, value);
    const Versioned found = Require(backend_->Open()->Read("a"));
    EXPECT_NE(version, "");
    EXPECT_EQ(found.version, version);
    EXPECT_TRUE(found.value == value) << value.size() << " bytes";
  }
}

TEST_P(StoreTest, AWrongVersionChangesNothing) {
  const std::string stale = Put("a", "", "one");
  const std::string current = Put("a", stale, "two");
  for (const std::string& wrong : {stale, std::string(), std::string("../x"), std::string(":"),
                                   current.substr(0, current.size() - 1), current + "0"}) {
    EXPECT_THAT(store_->CompareAndSwap("a", wrong, "three"), Fails(StatusCode::kAborted, ""));
    EXPECT_THAT(store_->Delete("a", wrong), Fails(StatusCode::kAborted, ""));
  }
  EXPECT_EQ(Get("a").value, "two");
  EXPECT_EQ(Get("a").version, current);
}

TEST_P(StoreTest, ADeletedKeyIsMissing) {
  const std::string version = Put("a", "", "one");
  ASSERT_OK(store_->Delete("a", version));
  EXPECT_EQ(Get("a").version, "");
  EXPECT_THAT(Require(store_->List("")), IsEmpty());
  EXPECT_THAT(store_->CompareAndSwap("a", version, "two"), Fails(StatusCode::kAborted, ""));
  EXPECT_THAT(store_->Delete("a", version), Fails(StatusCode::kAborted, ""));
  EXPECT_OK(store_->Delete("a", ""));
}

TEST_P(StoreTest, AVersionNeverComesBack) {
  std::set<std::string> versions;
  for (int life = 0; life < 3; ++life) {
    const std::string first = Put("a", "", "same");
    const std::string second = Put("a", first, "same");
    versions.insert({first, second});
    ASSERT_OK(store_->Delete("a", second));
  }
  const auto wiped = GetParam().make();
  versions.insert(Require(wiped->Open()->CompareAndSwap("a", "", "same")));
  EXPECT_EQ(versions.size(), 7);
}

// The Kubernetes store keeps this key in a Lease, and the others in ConfigMaps.
TEST_P(StoreTest, TheLeadersKeyIsLikeAnyOther) {
  const std::string value("\0\xff", 2);
  const std::string first = Put("leader", "", value);
  EXPECT_THAT(store_->CompareAndSwap("leader", "", "x"), Fails(StatusCode::kAborted, ""));
  const std::string second = Put("leader", first, value);
  EXPECT_THAT(store_->CompareAndSwap("leader", first, "x"), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(Get("leader").value, value);
  ASSERT_OK(store_->Delete("leader", second));
  EXPECT_THAT(store_->CompareAndSwap("leader", second, "x"), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(Get("leader").version, "");
}

TEST_P(StoreTest, ListsMoreThanAPage) {
  std::vector<std::string> keys;
  for (int i = 1000; i < 1510; ++i) Put(keys.emplace_back("job-" + std::to_string(i)), "", "x");
  EXPECT_EQ(Require(store_->List("job-")), keys);
}

TEST_P(StoreTest, ListsByPrefixInOrder) {
  for (const char* key : {"job-b", "leader", "job-a-1", "job-a"}) Put(key, "", "x");
  EXPECT_THAT(Require(store_->List("job-")), ElementsAre("job-a", "job-a-1", "job-b"));
  EXPECT_THAT(Require(store_->List("")), ElementsAre("job-a", "job-a-1", "job-b", "leader"));
  EXPECT_THAT(Require(store_->List("x")), IsEmpty());
}

TEST_P(StoreTest, RefusesBadKeysAndHugeValues) {
  const auto bad_key = Fails(StatusCode::kInvalidArgument, "is not a key");
  for (const std::string& key :
       {std::string(), std::string("../a"), std::string("A"), std::string("a-"),
        std::string("a\0b", 3), std::string(kMaxKeyBytes + 1, 'a')}) {
    EXPECT_THAT(store_->Read(key), bad_key);
    EXPECT_THAT(store_->CompareAndSwap(key, "", "x"), bad_key);
    EXPECT_THAT(store_->Delete(key, ""), bad_key);
  }
  EXPECT_THAT(store_->CompareAndSwap("a", "", std::string(kMaxValueBytes + 1, 'x')),
              Fails(StatusCode::kInvalidArgument, "limit"));
  EXPECT_THAT(Require(store_->List("")), IsEmpty());
  EXPECT_OK(store_->CompareAndSwap(std::string(kMaxKeyBytes, 'a'), "", "x"));
}

TEST_P(StoreTest, ConcurrentWritersLoseNoUpdate) {
  constexpr size_t kWriters = 4;
  constexpr size_t kEach = 25;
  {
    std::vector<std::jthread> writers;
    for (size_t i = 0; i < kWriters; ++i) {
      writers.emplace_back([store = backend_->Open()] {
        for (size_t done = 0; done < kEach;) {
          ASSERT_OK_AND_ASSIGN(const Versioned found, store->Read("a"));
          const auto written = store->CompareAndSwap("a", found.version, found.value + "x");
          if (absl::IsAborted(written.status())) continue;
          ASSERT_OK(written);
          ++done;
        }
      });
    }
  }
  EXPECT_EQ(Get("a").value.size(), kWriters * kEach);
}

}  // namespace
}  // namespace lightship::server
