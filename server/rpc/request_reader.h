#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "lightship/v1/session.pb.h"

namespace lightship::server {

// Parses a serialised SessionRequest one RankMessage at a time, since a request may hold millions.
class RequestReader {
 public:
  RequestReader() = default;
  // The bytes must outlive this.
  explicit RequestReader(absl::string_view bytes) : rest_(bytes) {}

  // Reads the next field into `message`. Returns false if it skipped an unknown field, such as one
  // from a later release.
  absl::StatusOr<bool> Take(v1::RankMessage& message);

  bool empty() const { return rest_.empty(); }
  size_t bytes() const { return rest_.size(); }

 private:
  absl::string_view rest_;
};

}  // namespace lightship::server
