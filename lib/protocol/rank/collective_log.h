#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "lightship/v1/session.pb.h"

namespace lightship::protocol {

// What one rank has issued on one group in one epoch.
class CollectiveLog {
 public:
  // Returns the collective's number, counted from 1 since the last verdict.
  uint32_t Issue(std::string description);

  // The oldest running collective has ended.
  void Complete();

  void Fail() { failed_ = true; }

  // No more will be issued until the verdict.
  void Close() { closed_ = true; }

  // The verdict has come.
  void Settle() {
    settled_ = issued_;
    closed_ = false;
  }

  size_t running() const { return running_.size(); }
  bool closed() const { return closed_; }
  bool failed() const { return failed_; }
  bool used() const { return issued_ > 0 || failed_ || closed_; }

  v1::Progress progress() const;

 private:
  uint64_t issued_ = 0;
  uint64_t settled_ = 0;
  uint64_t digest_ = 0;
  bool failed_ = false;
  bool closed_ = false;
  std::string latest_;
  std::deque<std::string> running_;
};

}  // namespace lightship::protocol
