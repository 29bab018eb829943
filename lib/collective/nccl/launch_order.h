#pragma once

#include <cstdint>
#include <memory>
#include <set>

#include "lib/base/mutex.h"

namespace lightship::collective {

// Has a rank launch its NCCL kernels in the order in which the program asked for them, whichever
// threads do that. Communicators on one GPU can deadlock if ranks launch them in different orders.
// Thread-safe.
class LaunchOrder {
 public:
  // A place in the order, which is given up when this is destroyed.
  class Turn {
   public:
    explicit Turn(std::shared_ptr<LaunchOrder> order) : order_(std::move(order)) {
      const base::MutexLock lock(order_->mutex_);
      place_ = order_->next_++;
      order_->waiting_.insert(place_);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const base::MutexLock lock(order_->mutex_);
      order_->waiting_.erase(place_);
    }

    bool has_come() const {
      const base::MutexLock lock(order_->mutex_);
      return *order_->waiting_.begin() == place_;
    }

   private:
    const std::shared_ptr<LaunchOrder> order_;
    uint64_t place_ = 0;
  };

 private:
  base::Mutex mutex_;
  uint64_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<uint64_t> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::collective
