// What every store must do.
#include "server/store/store.h"

#include <cstdlib>
#include <set>
#include <thread>

#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Require;
using testing::ElementsAre;
using testing::IsEmpty;

// An empty store, and whatever it needs to run.
class Backend {
 public:
  virtual ~Backend() = default;

  // Another client of the same records.
  virtual std::shared_ptr<Store> Open() = 0;
};

class MemoryBackend final : public Backend {
 public:
  std::shared_ptr<Store> Open() override { return store_; }

 private:
  std::shared_ptr<Store> store_ = Require(OpenStore("memory:"));
};

class FileBackend final : public Backend {
 public:
  std::shared_ptr<Store> Open() override { return Require(OpenStore("file:" + directory_.path())); }

 private:
  test::TempDir directory_;
};

template <typename T>
std::unique_ptr<Backend> Make() {
  return std::make_unique<T>();
}

struct Kind {
  const char* name;
  std::unique_ptr<Backend> (*make)();
};

class StoreTest : public testing::TestWithParam<Kind> {
 protected:
  std::string Put(const std::string& key, const std::string& version, const std::string& value) {
    return Require(store_->CompareAndSwap(key, version, value));
  }
  Versioned Get(const std::string& key) { return Require(store_->Read(key)); }

  std::unique_ptr<Backend> backend_ = GetParam().make();
  std::shared_ptr<Store> store_ = backend_->Open();
};

INSTANTIATE_TEST_SUITE_P(Stores, StoreTest,
                         testing::Values(Kind{"Memory", Make<MemoryBackend>},
                                         Kind{"File", Make<FileBackend>}),
                         [](const auto& instance) { return instance.param.name; });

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
  for (const std::string& wrong : {stale, std::string(), std::string("../x")}) {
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

TEST_P(StoreTest, ListsByPrefixInOrder) {
  for (const char* key : {"job-b", "leader", "job-a-1", "job-a"}) Put(key, "", "x");
  EXPECT_THAT(Require(store_->List("job-")), ElementsAre("job-a", "job-a-1", "job-b"));
  EXPECT_THAT(Require(store_->List("")), ElementsAre("job-a", "job-a-1", "job-b", "leader"));
  EXPECT_THAT(Require(store_->List("x")), IsEmpty());
}

TEST_P(StoreTest, RefusesBadKeysAndHugeValues) {
  const auto bad_key = Fails(StatusCode::kInvalidArgument, "is not a key");
  for (const std::string& key : {std::string(), std::string("../a"), std::string("A"),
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

TEST(OpenStoreTest, TakesWhatPeopleType) {
  const test::TempDir home;
  setenv("HOME", home.path().c_str(), 1);
  EXPECT_OK(OpenStore(" Memory:\n"));
  EXPECT_OK(OpenStore("memory"));
  const std::string directory = home / "a b/c:d";
  for (const std::string& uri : {"file:" + directory, " FILE: " + directory + "/\n",
                                 "file://" + directory, std::string("file:~/a b/c:d")}) {
    EXPECT_EQ(Require(OpenStore(uri))->Describe("k"), directory + "/k.record") << uri;
  }
}

TEST(OpenStoreTest, RefusesAnythingElse) {
  for (const char* uri : {"", "file:", "/some/path", "memory:x", "redis:host"}) {
    EXPECT_THAT(OpenStore(uri), Fails(StatusCode::kInvalidArgument, "use file:DIRECTORY")) << uri;
  }
}

}  // namespace
}  // namespace lightship::server
