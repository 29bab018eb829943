#pragma once

namespace lightship::python {

// Wakes the Python thread that reads the mailbox. Any thread may call it, under any lock.
void WakeMailboxReader();

}  // namespace lightship::python
