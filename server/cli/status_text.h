#pragma once

#include <string>

#include "lightship/v1/status.pb.h"

// The operator API's answers for a terminal. Whatever they quote stays text.
namespace lightship::cli {

// Whole lines: a table of jobs, or each job with its replicas if those are listed.
std::string StatusText(const v1::GetStatusResponse& status);

// With no newline.
std::string EventLine(const v1::Event& event, bool with_job);

}  // namespace lightship::cli
