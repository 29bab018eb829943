#pragma once

#include <cstdint>
#include <vector>

#include "lightship/v1/quorum.pb.h"

// Which replica computes which batch.
namespace lightship::protocol {

// The ledger once its first `count` indices have been used.
v1::Ledger Advance(const v1::Ledger& ledger, uint64_t count);

// The ledger after an epoch has committed `steps` steps.
v1::Ledger LedgerAfter(const v1::Plan& plan, uint64_t steps);

// A member's batches in one round of an epoch.
std::vector<uint64_t> BatchesOf(const v1::Plan& plan, const v1::Member& member, uint64_t round);

// Divides `total` batches between `holders`, of which the first take the remainder.
std::vector<uint32_t> EvenShares(uint32_t total, uint32_t holders);

// Sets the batches of a new epoch in `plan`, whose ledger must be set, and in the first
// `held.size()` of `members`, which are its holders. `held` has the batches that each holder had in
// an aborted step. A holder keeps all of those and is marked `kept`, unless an earlier holder has
// already kept one of them. `shares`, if given, divides global_batches between the holders.
void AssignBatches(const v1::Settings& settings, const std::vector<std::vector<uint64_t>>& held,
                   v1::Plan& plan, std::vector<v1::Member>& members,
                   std::vector<uint32_t> shares = {});

}  // namespace lightship::protocol
