#pragma once

#include "absl/status/status.h"

// A forked child, such as a data loader, gets copies of its parent's sockets and none of its
// threads. The copies would hide the parent's death from its peers. All of this is thread-safe.
namespace lightship::net {

// In a child forked from now on, this socket is replaced by /dev/null. There is nothing to undo
// when it is closed: a descriptor that has been reused for something else is left alone.
void HideFromChildren(int socket);

// True in a child that was forked after the first HideFromChildren. Takes no lock.
bool InForkedChild();

// Returns FailedPrecondition in such a child, and otherwise OK.
absl::Status RefuseForkedChild();

}  // namespace lightship::net
