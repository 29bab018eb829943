// The file store's disk fills up, is wiped, or loses the end of a record, while a job trains.

#include <sys/mount.h>

#include <filesystem>
#include <fstream>
#include <optional>

#include "lib/protocol/common/formats.h"
#include "tests/cases/case.h"
#include "tests/support/namespaces.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

class StoresDisk : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!EnterNamespaces()) return;
    MountTmpfs(disk_.path(), "size=256k");
    lighthouse_.emplace("file:" + store_).Start();
    StartAll(job_.emplace(Job::kProcesses, Patient(lighthouse_->address())), {"a", "b", "c"});
  }

  void TearDown() override {
    if (lighthouse_) umount2(disk_.path().c_str(), MNT_DETACH);
  }

  bool Said(const std::string& text) {
    return lighthouse_->process().output().find(text) != std::string::npos;
  }

  const TempDir disk_;
  const std::string store_ = disk_ / "store";
  const std::string record_ = store_ + "/" + protocol::JobKey({.job = "default"}) + ".record";
  std::optional<LighthouseProcess> lighthouse_;
  std::optional<Job> job_;
};

TEST_F(StoresDisk, WhileItIsFullStepsCommitAndAnAbortWaitsForRoom) {
  // A store write that is under way frees a page as it ends, so keep filling the disk.
  Await("the disk to be full", [&] {
    std::ofstream(disk_ / "ballast", std::ios::app) << std::string(256 << 10, 'x');
    return Said("make room on that disk");
  });
  job_->Start({"d"});
  job_->trainer("d").process().AwaitLine("waiting for the lighthouse's store");
  job_->AwaitCommit({"a", "b", "c"});

  job_->Kill("c");
  job_->trainer("a").process().AwaitLine("No space left on device");
  EXPECT_THAT(job_->events(Kind::kAborted), IsEmpty()) << "what is not stored is not announced";
  std::filesystem::remove(disk_ / "ballast");
  job_->Finish({"a", "b", "d"});
}

TEST_F(StoresDisk, AfterAWipeTheLeaderWritesItsRecordsBackForItsSuccessor) {
  std::filesystem::rename(store_, disk_ / "gone");
  job_->AwaitCommit({"a", "b", "c"});
  job_->Kill("c");
  const Event before = job_->AwaitCommit({"a", "b"});
  lighthouse_->Kill();
  lighthouse_->Start();
  EXPECT_EQ(job_->AwaitCommit({"a", "b"}).epoch, before.epoch);
  job_->Finish({"a", "b"});
}

TEST_F(StoresDisk, ARecordThatIsCutShortIsNamedAndLeftAloneWhileTrainersWait) {
  lighthouse_->Kill();
  const std::string whole = ReadFile(record_);
  const std::string cut = whole.substr(0, whole.size() - 20);
  WriteFile(record_, cut);
  lighthouse_->Start();
  EXPECT_THAT(lighthouse_->process().AwaitLine("damaged"), HasSubstr(record_));
  job_->Start({"new"});
  EXPECT_THAT(job_->AwaitEvent("new", Kind::kFailed).text, HasSubstr("Restore or remove it"));
  EXPECT_EQ(ReadFile(record_), cut);

  WriteFile(record_, whole);
  job_->Finish({"a", "b", "c"});
  EXPECT_THAT(job_->events(Kind::kAborted), IsEmpty());
}

}  // namespace
}  // namespace lightship::test
