#include "lib/protocol/rank/collective_log.h"

#include <xxhash.h>

#include <utility>

#include "lib/base/invariant.h"

namespace lightship::protocol {

uint32_t CollectiveLog::Issue(std::string description) {
  digest_ = XXH3_64bits_withSeed(description.data(), description.size(), digest_);
  running_.push_back(std::move(description));
  return static_cast<uint32_t>(++issued_ - settled_);
}

void CollectiveLog::Complete() {
  INVARIANT(!running_.empty());
  latest_ = std::move(running_.front());
  running_.pop_front();
}

v1::Progress CollectiveLog::progress() const {
  v1::Progress progress;
  progress.set_issued(issued_);
  progress.set_settled(settled_);
  progress.set_digest(digest_);
  progress.set_failed(failed_);
  progress.set_closed(closed_);
  if (!running_.empty()) {
    progress.set_waiting_in(issued_ - running_.size() + 1);
    progress.set_description(running_.front());
  } else if (issued_ > settled_) {
    progress.set_description(latest_);
  }
  return progress;
}

}  // namespace lightship::protocol
