#include "lib/net/name_cache.h"

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "lib/base/mutex.h"
#include "lib/base/resources.h"
#include "lib/base/status_macros.h"
#include "lib/net/resolve.h"

namespace lightship::net {
namespace {

using Numbers = absl::StatusOr<std::vector<Address>>;

constexpr Duration kGapWhileUnresolved = std::chrono::milliseconds(250);
constexpr size_t kMostNames = 64;
constexpr size_t kMostNumbersPerName = 16;

Numbers LookUpNumbers(const Address& name) {
  ASSIGN_OR_RETURN(const std::vector<Endpoint> endpoints, Resolve(name));
  std::vector<Address> numbers;
  for (const Endpoint& endpoint : endpoints) {
    ASSIGN_OR_RETURN(Address number, ToAddress(endpoint));
    if (numbers.size() < kMostNumbersPerName) numbers.push_back(std::move(number));
  }
  return numbers;
}

}  // namespace

// getaddrinfo cannot be interrupted, so each lookup has a thread that can be left behind with this.
struct NameCache::Shared {
  struct Entry {
    Numbers numbers = std::vector<Address>();
    Time looked_up_at = Time::min();  // kNever while a lookup is running.

    bool resolved() const { return numbers.ok() && !numbers->empty(); }
  };

  void Record(const Address& name, Numbers found) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Entry& entry = entries[name.ToString()];
    if (found.ok() || !entry.resolved()) entry.numbers = std::move(found);
    entry.looked_up_at = Clock::now();
    changed.NotifyAll();
  }

  // Forgets the name that was looked up longest ago.
  void ForgetOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    entries.erase(std::ranges::min_element(
        entries, {}, [](const auto& entry) { return entry.second.looked_up_at; }));
  }

  base::Mutex mutex;
  base::CondVar changed;
  std::map<std::string, Entry> entries ABSL_GUARDED_BY(mutex);
};

NameCache::NameCache() : shared_(std::make_shared<Shared>()) {}

void NameCache::Refresh(const std::vector<Address>& addresses, Duration max_age,
                        Duration patience) {
  Shared& shared = *shared_;
  const base::MutexLock lock(shared.mutex);
  std::vector<std::string> begun;
  for (const Address& name : addresses) {
    if (!name.is_name()) continue;
    Shared::Entry& entry = shared.entries[name.ToString()];
    if (entry.looked_up_at > Clock::now() - (entry.resolved() ? max_age : kGapWhileUnresolved))
      continue;
    entry.looked_up_at = kNever;
    begun.push_back(name.ToString());
    absl::StatusOr<std::thread> thread =
        base::StartThread("lightship-dns", [name, owner = shared_] {
          Numbers found = LookUpNumbers(name);
          const base::MutexLock relock(owner->mutex);
          owner->Record(name, std::move(found));
        });
    thread.ok() ? thread->detach() : shared.Record(name, thread.status());
  }
  while (shared.entries.size() > std::max(kMostNames, 2 * addresses.size())) shared.ForgetOldest();
  const Time deadline = Clock::now() + patience;
  for (const std::string& name : begun) {
    shared.changed.WaitUntil(shared.mutex, deadline,
                             [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(shared.mutex) {
                               return shared.entries[name].looked_up_at != kNever;
                             });
  }
}

Numbers NameCache::Find(const Address& address) const {
  if (!address.is_name()) return std::vector{address};
  const base::MutexLock lock(shared_->mutex);
  const auto found = shared_->entries.find(address.ToString());
  return found == shared_->entries.end() ? std::vector<Address>() : found->second.numbers;
}

}  // namespace lightship::net
