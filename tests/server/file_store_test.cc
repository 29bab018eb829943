#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <iostream>
#include <utility>

#include "server/store/store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace {
thread_local std::function<void()> before_rename;
}

// Replaces the C library's rename, so that a test can pause a change at its worst moment: after it
// has compared the version, and before it commits.
extern "C" int rename(const char* from, const char* to) noexcept {
  if (before_rename) std::exchange(before_rename, nullptr)();
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace lightship::server {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using test::Fails;
using test::Require;
using testing::ElementsAre;

class FileStoreTest : public testing::Test {
 protected:
  std::shared_ptr<Store> Open() const { return Require(OpenStore("file:" + directory_)); }
  std::string Value() const { return Require(store_->Read("a")).value; }
  bool Tidy() const { return fs::is_empty(directory_ + "/.staging"); }

  void DieBeforeCommit() {
    EXPECT_EXIT(
        {
          before_rename = [] { raise(SIGKILL); };
          store_->CompareAndSwap("a", version_, "lost").IgnoreError();
        },
        testing::KilledBySignal(SIGKILL), "");
    EXPECT_FALSE(Tidy());
    EXPECT_EQ(Value(), "first");
  }

  const test::TempDir parent_;
  const std::string directory_ = parent_ / "state/store";
  const std::shared_ptr<Store> store_ = Open();
  const std::shared_ptr<Store> rival_ = Open();
  const std::string file_ = store_->Describe("a");
  const std::string version_ = Require(store_->CompareAndSwap("a", "", "first"));
};

TEST_F(FileStoreTest, OnlyTheOwnerCanReadIt) {
  EXPECT_EQ(fs::status(directory_).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(file_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(FileStoreTest, AFrozenWriteNeitherBlocksNorUndoesAnother) {
  before_rename = [&] { EXPECT_OK(rival_->CompareAndSwap("a", version_, "rival")); };
  EXPECT_THAT(store_->CompareAndSwap("a", version_, "frozen"), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(Value(), "rival");
  EXPECT_TRUE(Tidy());
}

TEST_F(FileStoreTest, AFrozenCreationDoesNotUndoAnother) {
  before_rename = [&] { EXPECT_OK(rival_->CompareAndSwap("b", "", "rival")); };
  EXPECT_THAT(store_->CompareAndSwap("b", "", "frozen"), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(Require(store_->Read("b")).value, "rival");
}

TEST_F(FileStoreTest, AFrozenDeleteSparesALaterWrite) {
  before_rename = [&] { EXPECT_OK(rival_->CompareAndSwap("a", version_, "rival")); };
  EXPECT_THAT(store_->Delete("a", version_), Fails(StatusCode::kAborted, ""));
  EXPECT_EQ(Value(), "rival");
  EXPECT_TRUE(Tidy());
}

TEST_F(FileStoreTest, AFrozenWriteDoesNotReviveADeletedKey) {
  before_rename = [&] { EXPECT_OK(rival_->Delete("a", version_)); };
  EXPECT_THAT(store_->CompareAndSwap("a", version_, "frozen"), Fails(StatusCode::kAborted, ""));
  EXPECT_FALSE(fs::exists(file_));
  EXPECT_TRUE(Tidy());
}

TEST_F(FileStoreTest, AWriteSurvivesAnotherProcessStarting) {
  before_rename = [&] { Open(); };
  EXPECT_OK(store_->CompareAndSwap("a", version_, "second"));
  EXPECT_EQ(Value(), "second");
}

TEST_F(FileStoreTest, WhatAKilledWriterLeftIsClearedAway) {
  DieBeforeCommit();
  Open();
  EXPECT_TRUE(Tidy());
  DieBeforeCommit();
  EXPECT_OK(store_->CompareAndSwap("a", version_, "second"));
  EXPECT_TRUE(Tidy());
}

TEST_F(FileStoreTest, CarriesOnAfterAWipe) {
  fs::remove_all(parent_ / "state");
  EXPECT_EQ(Require(store_->Read("a")).version, "");
  EXPECT_TRUE(Require(store_->List("")).empty());
  EXPECT_THAT(store_->CompareAndSwap("a", version_, "second"), Fails(StatusCode::kAborted, ""));
  before_rename = [&] { fs::remove_all(directory_); };
  EXPECT_OK(store_->CompareAndSwap("a", "", "again"));
  EXPECT_EQ(Value(), "again");
}

TEST_F(FileStoreTest, ACutFileIsNeverMissing) {
  const std::string whole = test::ReadFile(file_);
  for (size_t size = 0; size < whole.size(); ++size) {
    test::WriteFile(file_, whole.substr(0, size));
    if (const auto found = store_->Read("a"); found.ok()) {
      EXPECT_NE(found->version, "") << size;
    } else {
      EXPECT_THAT(found, Fails(StatusCode::kDataLoss, file_)) << size;
    }
    EXPECT_FALSE(store_->CompareAndSwap("a", "", "new").ok()) << size;
    EXPECT_EQ(test::ReadFile(file_), whole.substr(0, size));
  }
}

TEST_F(FileStoreTest, SomethingElseInARecordsPlaceIsDamage) {
  test::WriteFile(file_, std::string(200, 'x'));
  EXPECT_THAT(store_->Read("a"), Fails(StatusCode::kDataLoss, file_));
  EXPECT_THAT(store_->Delete("a", version_), Fails(StatusCode::kDataLoss, file_));
  fs::remove(file_);
  ASSERT_EQ(mkfifo(file_.c_str(), 0600), 0);
  EXPECT_THAT(store_->Read("a"), Fails(StatusCode::kDataLoss, file_));
}

TEST_F(FileStoreTest, LeavesOtherFilesAlone) {
  for (const char* name : {"/notes", "/Not a key.record", "/.staging/notes"}) {
    test::WriteFile(directory_ + name, "mine");
  }
  EXPECT_THAT(Require(Open()->List("")), ElementsAre("a"));
  EXPECT_EQ(test::ReadFile(directory_ + "/.staging/notes"), "mine");
}

TEST_F(FileStoreTest, AWriteThatFindsNoRoomKeepsTheOldValue) {
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight = {.rlim_cur = 100, .rlim_max = usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const auto written = store_->CompareAndSwap("a", version_, std::string(200, 'x'));
  setrlimit(RLIMIT_FSIZE, &usual);
  EXPECT_THAT(written, Fails(StatusCode::kResourceExhausted, "make room"));
  EXPECT_EQ(Value(), "first");
  EXPECT_TRUE(Tidy());
  EXPECT_OK(store_->CompareAndSwap("a", version_, std::string(200, 'x')));
}

TEST_F(FileStoreTest, AnUnusableDirectoryIsRefusedAtOnce) {
  EXPECT_THAT(OpenStore("file:" + file_), Fails(StatusCode::kPermissionDenied, file_));

  fs::permissions(directory_, fs::perms::owner_write, fs::perm_options::remove);
  EXPECT_EXIT(
      {
        constexpr uid_t kNobody = 65534;  // Root may write anywhere.
        if (getuid() == 0 && setuid(kNobody) != 0) _exit(1);
        std::cerr << OpenStore("file:" + directory_).status();
        _exit(0);
      },
      testing::ExitedWithCode(0), "Permission denied; the store needs a directory");
  fs::permissions(directory_, fs::perms::owner_all);
}

}  // namespace
}  // namespace lightship::server
