#include "server/store/memory_store.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "server/store/checks.h"

namespace lightship::server {
namespace {

class MemoryStore final : public Store {
 public:
  absl::StatusOr<Versioned> Read(const std::string& key) override {
    RETURN_IF_ERROR(CheckKey(key));
    const base::MutexLock lock(mutex_);
    const auto found = records_.find(key);
    return found == records_.end() ? Versioned{} : found->second;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    const base::MutexLock lock(mutex_);
    std::vector<std::string> keys;
    for (const auto& [key, record] : records_) {
      if (key.starts_with(prefix)) keys.push_back(key);
    }
    return keys;
  }

  absl::StatusOr<std::string> CompareAndSwap(const std::string& key,
                                             const std::string& expected_version,
                                             const std::string& value) override {
    RETURN_IF_ERROR(CheckWrite(key, value));
    const base::MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckVersion(key, VersionOf(key), expected_version));
    return (records_[key] = {value, NewVersion()}).version;
  }

  absl::Status Delete(const std::string& key, const std::string& expected_version) override {
    RETURN_IF_ERROR(CheckKey(key));
    const base::MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckVersion(key, VersionOf(key), expected_version));
    records_.erase(key);
    return absl::OkStatus();
  }

  std::string Describe(const std::string& key) const override {
    return absl::StrCat("memory:", key);
  }

 private:
  std::string VersionOf(const std::string& key) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = records_.find(key);
    return found == records_.end() ? "" : found->second.version;
  }

  base::Mutex mutex_;
  std::map<std::string, Versioned> records_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Store> NewMemoryStore() { return std::make_shared<MemoryStore>(); }

}  // namespace lightship::server
