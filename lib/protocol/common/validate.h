#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "lightship/v1/operator.pb.h"
#include "lightship/v1/record.pb.h"
#include "lightship/v1/session.pb.h"

// Checks on whatever comes from outside, so that the state machines can rely on it.
namespace lightship::protocol {

// `what` names the option in the error.
absl::Status ValidateName(absl::string_view what, absl::string_view name);

absl::Status ValidateNode(absl::string_view node);

absl::Status Validate(const v1::Settings& settings);
absl::Status Validate(const v1::Ledger& ledger);
absl::Status Validate(const v1::Metric& metric);
absl::Status Validate(const v1::Hello& hello);
// `ranks` is the number of those whose report it is.
absl::Status Validate(const v1::Report& report, size_t ranks = 1);
absl::Status Validate(const v1::Quorum& quorum);
absl::Status Validate(const v1::JobRecord& record);
absl::Status Validate(const v1::Selector& selector);

// Such as "min_replicas is 3 here and 2 in the job". Empty if they are equal.
std::string Difference(const v1::Settings& here, const v1::Settings& job);

}  // namespace lightship::protocol
