#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "lightship/v1/quorum.pb.h"

// Who gets the state from whom, in an epoch whose members all have chunks. Members are given by
// their indices.
namespace lightship::protocol {

// If an epoch heals more members than it has holders, the rest get the state from other joiners,
// which pass it on as it arrives. This is the one that passes it to `index`, if any does. No joiner
// serves more than two, and a chunk makes fewer than a hundred hops.
std::optional<uint32_t> PassedOnBy(const v1::Plan& plan, uint32_t index);
// To how many joiners the member passes it on.
uint32_t PassesOn(const v1::Plan& plan, uint32_t index);

// The holders, besides its own donor, from which a member fetches if nobody passes the state to it.
std::vector<uint32_t> MoreDonors(const v1::Plan& plan, const v1::Member& member);

}  // namespace lightship::protocol
