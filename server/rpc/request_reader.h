#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lightship/v1/session.pb.h"

namespace lightship::server {

// A serialised SessionRequest, read one message at a time. A whole one may hold millions.
class RequestReader {
 public:
  RequestReader() = default;
  // The bytes must outlive this.
  explicit RequestReader(absl::string_view bytes) : rest_(bytes) {}

  // Reads the next field. False if it is no message but a field of a later release.
  absl::StatusOr<bool> Take(v1::RankMessage& message);

  bool empty() const { return rest_.empty(); }
  size_t bytes() const { return rest_.size(); }

 private:
  absl::string_view rest_;
};

}  // namespace lightship::server
