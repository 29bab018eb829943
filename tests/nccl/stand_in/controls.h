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
//   init_ms         Connecting takes this long, and an abort takes abort_ms.
//   stall           Collectives do not finish.
//   desert          To its peers, a stalled collective looks aborted.
//   fail_next       The next collective reports a remote error, and does not finish.
//   fabric_down     Kernels move no data, and look lost to their peers. Connecting still works.
//   corrupt         The next this many transfers from rank to rank arrive with a wrong byte.
//   peer_loss       What a collective does when a peer has died or aborted: a PeerLoss.
//   abort_hangs     An abort never returns.
//   abort_alone     An abort does not wait for the peers' aborts, as it may on one host.
//   device_fault    Queries, launches and frees report an illegal address.
//   capturing       All streams are being captured into graphs.
//   other_capture   Some thread is capturing a graph in global mode, which forbids queries.
//   memory_full     Allocations fail.
//   memory_bytes    If not 0, the GPU's size. A framework's cache holds cached_bytes of that, and
//                   connecting needs nccl_bytes to be free.
//   unified         Any address passes for one on GPU 0, for arrays that others have allocated.
//
// And these it counts: allocations (of memory, events and streams), communicators (ever),
// open_communicators, ready_communicators (ever), aborts (begun), collectives (ever),
// running_collectives, wrong_results, used_bytes, copied_bytes (between a GPU and the host),
// received_bytes (from rank to rank) and host_waits (for events, by the main thread). launch_order
// is a hash of all the collectives that have been launched, on any communicator.
extern "C" {
void StandInSet(const char* control, int64_t value);
int64_t StandInGet(const char* control);
}

namespace lightship::stand_in {

enum PeerLoss : int64_t { kHang, kRemoteError, kWrongData };

}  // namespace lightship::stand_in
