#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "lib/base/clock.h"
#include "lib/protocol/common/effects.h"

namespace lightship::protocol {

// Brings one key of the store to a wanted value. A write that fails may still land, so it is never
// given up: the key is read again, and the owner decides whether what is there may be replaced.
class StoredKey {
 public:
  enum class Outcome : uint8_t {
    kPending,
    kWritten,  // The value last given to Write is stored.
    kFound,    // A read found something else. Answer with Write, Retry, Abandon or Refuse.
    kFailed,   // See status(). It will be tried again.
  };

  StoredKey(std::string key, Effects& effects) : key_(std::move(key)), effects_(effects) {}

  // Does nothing if the key is busy.
  void Read();

  // Replaces any value still wanted. The key must have been read.
  void Write(std::string value);

  void Retry();
  void Abandon() { wanted_.reset(); }

  // Leaves what was found untouched, and looks again later.
  void Refuse(const absl::Status& why, Time now);

  Outcome OnReply(const StoreReply& reply, Time now);
  void Tick(Time now);

  const std::string& key() const { return key_; }
  bool unanswered() const { return request_ != Request::kNone; }
  bool writing() const { return wanted_.has_value(); }

  // The last failure, until a write succeeds, or a read with nothing left to write.
  const absl::Status& status() const { return status_; }

 private:
  enum class Request : uint8_t { kNone, kRead, kWrite, kOutdatedWrite };

  Outcome Written();

  std::string key_;
  Effects& effects_;
  std::string version_;
  std::optional<std::string> wanted_;
  Request request_ = Request::kNone;
  Time read_at_ = kNever;
  absl::Status status_;
};

}  // namespace lightship::protocol
