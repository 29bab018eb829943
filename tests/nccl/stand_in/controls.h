#pragma once

#include <cstdint>

// The stand-in for CUDA and NCCL is two libraries with the real ones' names. It moves and reduces
// the data, on threads and over local sockets, and ends the process with "stand-in: " and the rule
// when one is broken. GPU memory faults if the host touches it.
//
// These are its settings, which start at 0:
//
//   version         If not 0, what NCCL reports.
//   stall_init      Communicators do not finish connecting.
//   stall           Collectives do not finish.
//   desert          To its peers, a stalled collective looks aborted.
//   fail_next       The next collective reports a remote error, and does not finish.
//   peer_loss       What a collective does when a peer has died or aborted: a PeerLoss.
//   abort_hangs     An abort never returns.
//   abort_alone     An abort does not wait for the peers' aborts, as it may on one host.
//   device_fault    Queries and launches report an illegal address.
//   capturing       All streams are being captured into graphs.
//   memory_full     Allocations fail.
//   unified         Any address passes for one on GPU 0, for arrays that others have allocated.
//
// And these it counts: allocations (of memory, events and streams), communicators (ever),
// open_communicators, collectives (ever), running_collectives and wrong_results.
extern "C" {
void StandInSet(const char* control, int64_t value);
int64_t StandInGet(const char* control);
}

namespace lightship::stand_in {

enum PeerLoss : int64_t { kHang, kRemoteError, kWrongData };

}  // namespace lightship::stand_in
