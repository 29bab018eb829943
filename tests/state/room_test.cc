#include "client/src/state/room.h"

#include <filesystem>
#include <fstream>
#include <string>

#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace lightship::client {
namespace {

constexpr uint64_t kMebibyte = 1 << 20;

class RoomToHeal : public testing::Test {
 protected:
  RoomToHeal() {
    Put("proc/meminfo", "MemTotal: 9999999 kB\nMemAvailable: 1024000 kB\nSwapFree: 1024 kB\n");
  }

  void Put(const std::string& file, const std::string& text) {
    const std::filesystem::path path = std::filesystem::path(root_.path()) / file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  void PutMebibytes(const std::string& file, uint64_t count) {
    Put(file, std::to_string(count * kMebibyte) + "\n");
  }
  Room Find() const { return FindRoom(root_.path()); }

  test::TempDir root_;
};

TEST_F(RoomToHeal, IsWhatTheMachineHasFreeWithoutALimit) {
  Put("proc/self/cgroup", "0::/job\n");
  Put("sys/fs/cgroup/job/memory.max", "max\n");
  PutMebibytes("sys/fs/cgroup/job/memory.current", 5);
  EXPECT_EQ(Find().bytes, 1001 * kMebibyte);
  EXPECT_OK(CheckRoom(1001 * kMebibyte, Find()));
  EXPECT_THAT(CheckRoom(1001 * kMebibyte + 1, Find()),
              test::Fails(absl::StatusCode::kResourceExhausted,
                          "needs 1002 MiB more, and the machine's memory leaves it 1001 MiB"));
}

TEST_F(RoomToHeal, IsTheLeastThatAnyCgroupAboveLeavesAndCountsCachedFilesAsFree) {
  Put("proc/self/cgroup", "0::/pod/job:7\n");
  PutMebibytes("sys/fs/cgroup/pod/job:7/memory.max", 900);
  PutMebibytes("sys/fs/cgroup/pod/job:7/memory.current", 100);
  EXPECT_EQ(Find().bytes, 800 * kMebibyte);
  PutMebibytes("sys/fs/cgroup/pod/memory.max", 500);
  PutMebibytes("sys/fs/cgroup/pod/memory.current", 400);
  Put("sys/fs/cgroup/pod/memory.stat", "anon 5\nactive_file 1048576\ninactive_file 2097152\n");
  EXPECT_EQ(Find().bytes, 103 * kMebibyte);
  EXPECT_EQ(Find().limit, "its cgroup's limit of 500 MiB");
}

TEST_F(RoomToHeal, FollowsVersion1InAContainerThatSeesOnlyItsOwnCgroup) {
  Put("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  PutMebibytes("sys/fs/cgroup/memory/memory.limit_in_bytes", 64);
  PutMebibytes("sys/fs/cgroup/memory/memory.usage_in_bytes", 70);
  EXPECT_EQ(Find().bytes, 0);
  Put("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 10485760\n");
  EXPECT_EQ(Find().bytes, 4 * kMebibyte);
}

TEST_F(RoomToHeal, IsUnlimitedWhereNothingCanBeRead) {
  Put("proc/meminfo", "");
  EXPECT_OK(CheckRoom(uint64_t{1} << 60, Find()));
}

}  // namespace
}  // namespace lightship::client
