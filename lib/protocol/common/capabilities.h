#pragma once

#include "absl/status/status.h"
#include "lightship/v1/session.pb.h"

// What ranks and lighthouses of different releases can do together. Each side says in the handshake
// what it offers and what it needs, and checks the other's answer.
//
// To add a capability, name it here and offer it in OwnCapabilities. A rank that cannot do without
// it adds it to the needs in its Hello. A lighthouse never needs a new one, since it must serve
// released trainers: it uses the capability only with ranks that offer it.
namespace lightship::protocol {

// The protocol of the first release, whose programs say nothing of capabilities.
inline constexpr const char* kCoreCapability = "core";
// The rank answers a LinkTest, and its data port answers those of other ranks. Whoever drives a
// Rank offers this, since it takes sockets.
inline constexpr const char* kLinkTestCapability = "link_test";
// The lighthouse follows Settings.balance_by_speed.
inline constexpr const char* kBalanceCapability = "balance";
// The lighthouse answers an AuditRequest.
inline constexpr const char* kAuditCapability = "audit";
// The rank serves and fetches state in hashed chunks, and audits samples of frozen state. Whoever
// drives a Rank offers this.
inline constexpr const char* kChunksCapability = "chunks";
// The rank keeps its groups when a quorum says so, and copes with an epoch that names it as a
// holder although it is none. Whoever drives a Rank offers this.
inline constexpr const char* kQuickChangeCapability = "quick_change";
// The lighthouse answers a Proposal.
inline constexpr const char* kChoicesCapability = "choices";
// The lighthouse follows Hello.hot_spare.
inline constexpr const char* kHotSparesCapability = "hot_spares";
// The lighthouse follows Settings.encrypt, and so keeps the job's secrets out of its store.
inline constexpr const char* kEncryptCapability = "encrypt";
// The rank's groups can spread their bytes over several connections to a peer. Whoever drives a
// Rank offers this.
inline constexpr const char* kStripesCapability = "stripes";
// The rank finds its siblings in Quorum.siblings, so its quorum need not list them all, and may be
// the same message as theirs. Whoever drives a Rank offers this.
inline constexpr const char* kSharedQuorumCapability = "shared_quorum";

// What every rank and lighthouse of this release offers and needs.
v1::Capabilities OwnCapabilities();

// FailedPrecondition, with what is lacking and which side to upgrade, unless each side offers all
// that the other needs. A side that lists nothing is of the first release.
absl::Status CheckCapabilities(const v1::Capabilities& rank, const v1::Capabilities& lighthouse);

}  // namespace lightship::protocol
