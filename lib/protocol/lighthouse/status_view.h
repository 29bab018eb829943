#pragma once

#include "lib/protocol/common/events.h"
#include "lib/protocol/lighthouse/job_stats.h"
#include "lib/protocol/lighthouse/job_view.h"

namespace lightship::protocol {

// Describes a loaded job for `lightship status`, the dashboard and the metrics.
JobStatus DescribeJob(const JobView& job, const JobStats& stats);

// Describes a job whose record could not be read or claimed.
JobStatus DescribeUnloadedJob(const JobLog& log);

}  // namespace lightship::protocol
