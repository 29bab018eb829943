#pragma once

#include <string>

#include "lightship/v1/status.pb.h"

// Formats the operator API's responses for a terminal. Control characters in them are escaped.
namespace lightship::cli {

// Whole lines: a table of jobs, or each job with its replicas if those are listed.
std::string StatusText(const v1::GetStatusResponse& status);

// One event as a line, with no newline at the end.
std::string EventLine(const v1::Event& event, bool with_job);

}  // namespace lightship::cli
