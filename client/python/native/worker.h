#pragma once

#include <sys/types.h>

namespace lightship::python {

// For a data loader's worker: ends the process on a SIGTERM from `sender`, and ignores any other.
// Its children get the signal's default action.
void HeedSigtermOnlyFrom(pid_t sender);

}  // namespace lightship::python
