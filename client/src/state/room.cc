#include "client/src/state/room.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace lightship::client {
namespace {

namespace fs = std::filesystem;

// Where one version of cgroups keeps its numbers.
struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;
};
constexpr CgroupFiles kCgroupV1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                   "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2 = {"sys/fs/cgroup", "memory.max", "memory.current", ""};

// Nothing if the file is missing, or says "max".
std::optional<uint64_t> ReadNumber(const fs::path& file) {
  uint64_t number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

// Reads lines that start with a name and a number.
std::map<std::string, uint64_t> ReadTable(const fs::path& file) {
  std::map<std::string, uint64_t> table;
  std::ifstream in(file);
  for (std::string line, name; std::getline(in, line);) {
    if (uint64_t number = 0; std::istringstream(line) >> name >> number) table[name] = number;
  }
  return table;
}

// A container may see its own cgroup at the mount point, with none of the folders on its path.
void LimitByCgroups(const fs::path& root, const CgroupFiles& files, fs::path group, Room& room) {
  for (;; group = group.parent_path()) {
    const fs::path folder = root / files.mount / group;
    const std::optional<uint64_t> limit = ReadNumber(folder / files.limit);
    const std::optional<uint64_t> usage = ReadNumber(folder / files.usage);
    if (limit && usage) {
      std::map<std::string, uint64_t> stat = ReadTable(folder / "memory.stat");
      const uint64_t cached = stat[absl::StrCat(files.stat_prefix, "active_file")] +
                              stat[absl::StrCat(files.stat_prefix, "inactive_file")];
      const uint64_t left = *limit - std::min(*limit, *usage - std::min(*usage, cached));
      if (left < room.bytes) {
        room = {left, absl::StrCat("its cgroup's limit of ", *limit >> 20, " MiB")};
      }
    }
    if (group.empty()) return;
  }
}

}  // namespace

Room FindRoom(const fs::path& root) {
  Room room;
  std::map<std::string, uint64_t> kib = ReadTable(root / "proc/meminfo");
  if (kib.contains("MemAvailable:")) {
    room = {(kib["MemAvailable:"] + kib["SwapFree:"]) << 10, "the machine's memory"};
  }
  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string line; std::getline(cgroups, line);) {
    // The fields are a number, the controllers, which version 2 leaves empty, and the path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 || !(fields[1].empty() || absl::StrContains(fields[1], "memory"))) {
      continue;
    }
    LimitByCgroups(root, fields[1].empty() ? kCgroupV2 : kCgroupV1,
                   fs::path(fields[2]).relative_path(), room);
  }
  return room;
}

absl::Status CheckRoom(uint64_t bytes, const Room& room) {
  if (bytes <= room.bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "there is no memory for this heal: the rank needs ", (bytes >> 20) + 1, " MiB more, and ",
      room.limit, " leaves it ", room.bytes >> 20,
      " MiB. Give it more, or use heal=rolling, which needs no second copy of the state"));
}

}  // namespace lightship::client
