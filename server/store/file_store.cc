// A record's file is a line that gives its version, and then the value.
//
// A change takes four steps:
//   1. Stage: make an entry, named after the key, in the staging directory.
//   2. Fence: remove every other staged entry for that key.
//   3. Compare the record's version.
//   4. Commit, by one rename that needs the staged entry. A write renames its staged file over the
//      record. A delete renames the record into its staged directory.
//
// Of any two changes, the one staged later finds the other's entry in step 2 unless that has been
// committed. So the earlier one either lands before the later one compares, or never. A process
// that was frozen after step 3 finds its entry gone and starts again. Fencing also clears away what
// a crash left behind.
#include "server/store/file_store.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lib/base/random.h"
#include "lib/base/status_macros.h"
#include "server/store/checks.h"
#include "server/store/files.h"
#include "server/store/stamp.h"

namespace lightship::server {
namespace {

constexpr absl::string_view kRecordSuffix = ".record";
constexpr absl::string_view kStagedSuffix = ".staged";

// Changes that fence each other wait a random, growing time: half a second in all at the most.
constexpr int kMaxAttempts = 12;
constexpr std::chrono::microseconds kFirstBackoff{250};

// Where a delete puts the record.
std::string TrashPath(const std::string& staged) { return absl::StrCat(staged, "/deleted"); }

// Removes a staged entry. Once this succeeds, the entry's change has either landed or never will.
absl::Status Unstage(const std::string& staged) {
  unlink(TrashPath(staged).c_str());
  if (std::remove(staged.c_str()) == 0 || errno == ENOENT || errno == ENOTEMPTY) {
    return absl::OkStatus();
  }
  return FileError(errno, "remove", staged);
}

class FileStore final : public Store {
 public:
  explicit FileStore(std::string directory)
      : directory_(std::move(directory)), staging_(absl::StrCat(directory_, "/.staging")) {}

  // Checks that the directory can be written, and clears the staged entries of all keys. A live
  // process whose entry is cleared just makes one more attempt.
  absl::Status Prepare() const {
    RETURN_IF_ERROR(MakeDirectories(staging_));
    for (const std::string& path : {directory_, staging_}) {
      if (access(path.c_str(), R_OK | W_OK | X_OK) != 0) return FileError(errno, "write to", path);
    }
    return Fence("", "");
  }

  absl::StatusOr<Versioned> Read(const std::string& key) override {
    RETURN_IF_ERROR(CheckKey(key));
    ASSIGN_OR_RETURN(Versioned record, ReadUpTo(key, kMaxValueBytes + 1));
    if (record.value.size() > kMaxValueBytes) return Damaged(PathOf(key), "it is too long");
    return record;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(directory_));
    std::vector<std::string> keys;
    for (absl::string_view name : names) {
      if (absl::ConsumeSuffix(&name, kRecordSuffix) && IsKey(name) &&
          absl::StartsWith(name, prefix)) {
        keys.emplace_back(name);
      }
    }
    std::sort(keys.begin(), keys.end());
    return keys;
  }

  absl::StatusOr<std::string> CompareAndSwap(const std::string& key,
                                             const std::string& expected_version,
                                             const std::string& value) override {
    RETURN_IF_ERROR(CheckWrite(key, value));
    std::string version = NewVersion();
    RETURN_IF_ERROR(Change(key, expected_version, Stamp(version, value)));
    return version;
  }

  absl::Status Delete(const std::string& key, const std::string& expected_version) override {
    RETURN_IF_ERROR(CheckKey(key));
    if (expected_version.empty()) return Compare(key, expected_version);
    return Change(key, expected_version, std::nullopt);
  }

  std::string Describe(const std::string& key) const override { return PathOf(key); }

 private:
  std::string PathOf(const std::string& key) const {
    return absl::StrCat(directory_, "/", key, kRecordSuffix);
  }

  absl::StatusOr<Versioned> ReadUpTo(const std::string& key, size_t value_bytes) const {
    ASSIGN_OR_RETURN(const std::optional<std::string> file,
                     ReadFile(PathOf(key), kStampBytes + value_bytes));
    if (!file) return Versioned{};
    return Unstamp(*file, PathOf(key));
  }

  absl::Status Compare(const std::string& key, const std::string& expected_version) const {
    ASSIGN_OR_RETURN(const Versioned record, ReadUpTo(key, 0));
    return CheckVersion(key, record.version, expected_version);
  }

  // Replaces the key's file with `contents`, or removes it if there are none.
  absl::Status Change(const std::string& key, const std::string& expected_version,
                      const std::optional<std::string>& contents) const {
    for (int attempt = 1;; ++attempt) {
      // A change that is bound to fail should not fence one that is not.
      RETURN_IF_ERROR(Compare(key, expected_version));
      const std::string staged = absl::StrCat(staging_, "/", key, ".", NewVersion(), kStagedSuffix);
      const absl::Status status = Attempt(key, expected_version, contents, staged);
      Unstage(staged).IgnoreError();
      if (status.ok()) return SyncDirectory(directory_);
      // NotFound means that it was fenced, or that the directory was wiped under it.
      if (!absl::IsNotFound(status)) return status;
      if (attempt == kMaxAttempts) {
        return absl::UnavailableError(absl::StrCat("gave up on ", PathOf(key), " after ", attempt,
                                                   " attempts, the last: ", status.message()));
      }
      std::this_thread::sleep_for(kFirstBackoff * (base::RandomId() % (1U << (attempt - 1))));
    }
  }

  absl::Status Attempt(const std::string& key, const std::string& expected_version,
                       const std::optional<std::string>& contents,
                       const std::string& staged) const {
    RETURN_IF_ERROR(MakeDirectories(staging_));
    RETURN_IF_ERROR(contents ? WriteNewFile(staged, *contents) : MakeDirectories(staged));
    // A change that was fenced while it waited for the disk should not fence another.
    if (access(staged.c_str(), F_OK) != 0) return FileError(errno, "find", staged);
    RETURN_IF_ERROR(Fence(absl::StrCat(key, "."), staged));
    RETURN_IF_ERROR(Compare(key, expected_version));
    const std::string record = PathOf(key);
    const std::string from = contents ? staged : record;
    const std::string to = contents ? record : TrashPath(staged);
    if (std::rename(from.c_str(), to.c_str()) != 0) return FileError(errno, "change", record);
    return absl::OkStatus();
  }

  absl::Status Fence(const std::string& prefix, const std::string& spared) const {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(staging_));
    for (const std::string& name : names) {
      const std::string staged = absl::StrCat(staging_, "/", name);
      if (name.starts_with(prefix) && absl::EndsWith(name, kStagedSuffix) && staged != spared) {
        RETURN_IF_ERROR(Unstage(staged));
      }
    }
    return absl::OkStatus();
  }

  const std::string directory_;
  const std::string staging_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Store>> OpenFileStore(const std::string& directory) {
  std::error_code error;
  const std::string path = std::filesystem::absolute(directory, error);
  if (error) return FileError(error.value(), "find", directory);
  auto store = std::make_shared<FileStore>(std::string(absl::StripSuffix(path, "/")));
  RETURN_IF_ERROR(store->Prepare());
  return store;
}

}  // namespace lightship::server
