#include "lib/protocol/lighthouse/stored_key.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/text.h"

namespace lightship::protocol {
namespace {
constexpr Duration kRetryAfter = std::chrono::milliseconds(200);
}

void StoredKey::Read() {
  if (unanswered() || read_at_ != kNever) return;
  request_ = Request::kRead;
  effects_.store_requests.push_back({.key = key_});
}

void StoredKey::Write(std::string value) {
  wanted_ = std::move(value);
  if (request_ == Request::kWrite) request_ = Request::kOutdatedWrite;
  Retry();
}

void StoredKey::Retry() {
  if (!wanted_ || unanswered() || read_at_ != kNever) return;
  request_ = Request::kWrite;
  effects_.store_requests.push_back({.key = key_, .value = wanted_, .expected_version = version_});
}

void StoredKey::Refuse(const absl::Status& why, Time now) {
  status_ = base::Annotate(why, absl::StrCat("cannot use \"", key_, "\" in the store"));
  read_at_ = now + kRetryAfter;
}

StoredKey::Outcome StoredKey::OnReply(const StoreReply& reply, Time now) {
  const Request request = std::exchange(request_, Request::kNone);
  if (request == Request::kNone) return Outcome::kPending;
  if (request != Request::kRead && absl::IsAborted(reply.status())) {
    Read();
    return Outcome::kPending;
  }
  if (!reply.ok()) {
    Refuse(reply.status(), now);
    return Outcome::kFailed;
  }
  version_ = reply->version;
  if (request == Request::kWrite) return Written();
  if (request == Request::kOutdatedWrite) {
    Retry();
    return Outcome::kPending;
  }
  if (wanted_ == reply->value) return Written();
  if (!wanted_) status_ = absl::OkStatus();
  return Outcome::kFound;
}

StoredKey::Outcome StoredKey::Written() {
  wanted_.reset();
  status_ = absl::OkStatus();
  return Outcome::kWritten;
}

void StoredKey::Tick(Time now) {
  if (now < read_at_) return;
  read_at_ = kNever;
  Read();
}

}  // namespace lightship::protocol
