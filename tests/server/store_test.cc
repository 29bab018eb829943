#include "server/store/store.h"

#include <cstdlib>

#include "tests/server/store_suite.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Require;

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

INSTANTIATE_TEST_SUITE_P(Stores, StoreTest,
                         testing::Values(StoreKind{"Memory", Make<MemoryBackend>},
                                         StoreKind{"File", Make<FileBackend>}),
                         NameOf);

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
