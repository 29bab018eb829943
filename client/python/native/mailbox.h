#pragma once

namespace lightship::python {

// Wakes the Python thread that reads the mailbox. For any thread, under any lock.
void RingMailbox();

}  // namespace lightship::python
