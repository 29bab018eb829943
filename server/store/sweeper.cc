#include "server/store/sweeper.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "lib/base/log.h"
#include "lib/base/mutex.h"
#include "lib/base/status_macros.h"
#include "lib/protocol/common/formats.h"

namespace lightship::server {
namespace {

// A sweep reads every job's record, so it runs only this many times in each retention period.
constexpr int kSweepsPerKeep = 10;
constexpr Duration kShortestInterval = std::chrono::seconds(1);
constexpr Duration kLongestInterval = std::chrono::hours(1);

constexpr std::chrono::milliseconds kStopWait{200};

enum class Fate : uint8_t { kStays, kNeedsDate, kExpired };

Fate FateOf(const v1::JobRecord& record, absl::Time now, Duration keep) {
  const bool finished = record.finished() && record.finished_unix_ms() != 0;
  const int64_t since = finished ? record.finished_unix_ms() : record.written_unix_ms();
  if (since == 0) return Fate::kNeedsDate;
  const Duration life = finished ? keep : std::max(keep, kLeastKeepOfAbandoned);
  return absl::FromUnixMillis(since) < now - absl::FromChrono(life) ? Fate::kExpired : Fate::kStays;
}

}  // namespace

absl::Status Sweep(Store& store, absl::Time now, Duration keep, const KeysInUse& in_use) {
  if (!in_use()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> keys, store.List("job-"));
  for (const std::string& key : keys) {
    const absl::StatusOr<Versioned> found = store.Read(key);
    if (absl::IsDataLoss(found.status())) continue;
    RETURN_IF_ERROR(found.status());
    absl::StatusOr<v1::JobRecord> record = protocol::DecodeJobRecord(found->value);
    const Fate fate = record.ok() ? FateOf(*record, now, keep) : Fate::kStays;
    if (fate == Fate::kStays) continue;
    // Ask after the read. A job that is loaded later still will write its record, which makes the
    // delete fail.
    const auto loaded = in_use();
    if (!loaded) break;
    if (loaded->contains(key)) continue;
    if (fate == Fate::kNeedsDate) {
      record->set_written_unix_ms(absl::ToUnixMillis(now));
      const auto dated = store.CompareAndSwap(key, found->version, protocol::Encode(*record));
      if (!absl::IsAborted(dated.status())) RETURN_IF_ERROR(dated.status());
      continue;
    }
    const absl::Status removed = store.Delete(key, found->version);
    if (absl::IsAborted(removed)) continue;
    RETURN_IF_ERROR(removed);
    base::Log(base::LogLevel::kInfo, "removed ", store.Describe(key),
              record->finished() ? ", of a finished job" : ", of an abandoned job");
  }
  return absl::OkStatus();
}

// The state that the thread uses. It outlives the sweeper if the thread is stuck in the store.
struct Sweeper::Shared {
  // Returns false once it is time to stop.
  bool SleepUntilNextSweep() {
    const Duration interval =
        std::clamp(keep / kSweepsPerKeep, kShortestInterval, kLongestInterval);
    const base::MutexLock lock(mutex);
    sweeping = false;
    changed.NotifyAll();
    sweeping =
        !changed.WaitUntil(mutex, Clock::now() + interval,
                           [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return stopping; });
    return sweeping;
  }

  void Run() {
    const auto guarded = [this] {
      const base::MutexLock lock(mutex);
      return stopping ? std::nullopt : in_use();
    };
    while (SleepUntilNextSweep()) {
      const absl::Status status = Sweep(*store, absl::Now(), keep, guarded);
      if (status.ok()) continue;
      base::Log(base::LogLevel::kWarning, "could not clear away old jobs: ", status.message());
    }
  }

  // Tells the thread to stop. False if a sweep is still in progress after kStopWait.
  bool Stop() {
    const base::MutexLock lock(mutex);
    stopping = true;
    changed.NotifyAll();
    return changed.WaitUntil(mutex, Clock::now() + kStopWait,
                             [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) { return !sweeping; });
  }

  const std::shared_ptr<Store> store;
  const Duration keep;
  const KeysInUse in_use;

  base::Mutex mutex;
  base::CondVar changed;
  bool sweeping ABSL_GUARDED_BY(mutex) = false;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

Sweeper::Sweeper(std::shared_ptr<Store> store, Duration keep, KeysInUse in_use)
    : shared_(new Shared{.store = std::move(store), .keep = keep, .in_use = std::move(in_use)}),
      thread_([shared = shared_] { shared->Run(); }) {}

Sweeper::~Sweeper() { shared_->Stop() ? thread_.join() : thread_.detach(); }

}  // namespace lightship::server
