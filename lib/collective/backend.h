#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "lib/collective/collective.h"
#include "lib/net/data_port.h"
#include "lib/net/link_spreader.h"

namespace lightship::collective {

struct GroupPeer {
  int index = 0;
  net::Peer peer;
};

// Describes a group, which is a fixed set of ranks, from one rank's point of view.
struct GroupSpec {
  net::ConnectionKey key;
  int rank = 0;
  int size = 1;
  int contributors = 1;  // Ranks from this one up add only the identity.
  // All the other ranks in a group of up to 32. In a larger one, only those at a distance of a
  // power of two round the ring, either way.
  std::vector<GroupPeer> peers;
  // If set, what goes to a peer on another machine is spread over as many connections as help,
  // starting from this number, which is kept up to date. All the ranks must set it, or none.
  net::LearnedFlows flows;
  // If set, the bytes that arrive over the data port are added to this. It must outlive the group.
  std::atomic<uint64_t>* bytes_received = nullptr;

  // The rank that is so far above this one round the ring, or below it for a negative distance.
  int RankAt(int distance) const { return (rank + size + distance) % size; }
};

// Moves and reduces the data of one group. Its ranks never change: other members make a new one.
// Thread-safe.
class Backend {
 public:
  using Done = std::function<void(absl::Status)>;

  // Cancels, waits until every `done` has returned, and closes the connections.
  virtual ~Backend() = default;

  // Queues a validated collective without blocking. A collective on GPU tensors must have its
  // `gpu_call`, and all of those must use the same GPU. Collectives run in order. `done`
  // is called once, in that order, on the backend's thread, and never from inside Submit or Cancel.
  // By then the backend has let go of the tensors. `done` may call Submit and Cancel.
  //
  // After one failure, all later collectives fail with the same status. Connections stay open, so
  // that peers do not take this rank for the cause.
  //   Unavailable          A link broke. net::SuspectOf names the peer.
  //   FailedPrecondition   A peer is in another collective; the message names both ranks and
  //                        calls. If all ranks submit and any two differ, at least one finds out.
  //
  // If the thread cannot start, this returns ResourceExhausted and `done` is never called.
  virtual absl::Status Submit(const Collective& collective, CallPosition position, Done done) = 0;

  // Makes the connections that every collective needs, in the background, so that the first one
  // need not. What goes wrong fails that collective. Peers need not call this.
  virtual void Connect() = 0;

  // Whether a collective has been submitted. Only such a group is worth keeping for a later epoch.
  virtual bool used() const = 0;

  // Takes the group into a later epoch with the same ranks. It goes on with the connections that it
  // has, and makes any new ones with `key`. Every collective that was submitted must be done.
  virtual void EnterEpoch(net::ConnectionKey key, int contributors) = 0;

  // Cancels, and has the backend's thread close the connections and exit. Does not block. Submit
  // and Connect must not be called afterwards.
  virtual void Close() = 0;

  // Makes the running collective and all later ones fail with `why`. Does not block. A connection
  // that is still being made is dropped, which that peer may see as a broken link.
  virtual void Cancel(absl::Status why) = 0;
};

// Makes a backend that runs Gloo's algorithms over our transport. Collectives by NCCL go to the
// NcclGroup that their GpuCall was assigned, which must be cancelled with the backend. It starts
// its thread and connects only when first needed. `data_port` must outlive the result.
std::unique_ptr<Backend> MakeGlooBackend(net::DataPort& data_port, GroupSpec spec);

}  // namespace lightship::collective
