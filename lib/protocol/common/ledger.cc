#include "lib/protocol/common/ledger.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "lib/protocol/common/limits.h"

namespace lightship::protocol {
namespace {

// The n-th unused index, counted from 0.
uint64_t Nth(const v1::Ledger& ledger, uint64_t n) {
  const auto returned = static_cast<uint64_t>(ledger.returned_size());
  return n < returned ? ledger.returned(static_cast<int>(n)) : ledger.next() + (n - returned);
}

bool Unused(const v1::Ledger& ledger, uint64_t index) {
  return index >= ledger.next() || std::ranges::binary_search(ledger.returned(), index);
}

v1::Ledger Without(const v1::Ledger& ledger, const std::set<uint64_t>& taken) {
  v1::Ledger rest;
  rest.set_next(std::max(ledger.next(), *taken.rbegin() + 1));
  for (uint64_t n = 0; Nth(ledger, n) < rest.next(); ++n) {
    if (!taken.contains(Nth(ledger, n))) rest.add_returned(Nth(ledger, n));
  }
  return rest;
}

// Takes all of `held`, or none if any index is used, taken, repeated or above `last`.
bool Claim(const v1::Ledger& ledger, const std::vector<uint64_t>& held, uint64_t last,
           std::set<uint64_t>& taken) {
  std::set<uint64_t> claim(held.begin(), held.end());
  const bool free = std::ranges::all_of(claim, [&](uint64_t index) {
    return index <= last && Unused(ledger, index) && !taken.contains(index);
  });
  if (!free || claim.size() != held.size()) return false;
  taken.merge(claim);
  return true;
}

}  // namespace

v1::Ledger Advance(const v1::Ledger& ledger, uint64_t count) {
  const uint64_t reused = std::min<uint64_t>(count, ledger.returned_size());
  v1::Ledger rest;
  rest.set_next(ledger.next() + (count - reused));
  rest.mutable_returned()->Add(ledger.returned().begin() + reused, ledger.returned().end());
  return rest;
}

v1::Ledger LedgerAfter(const v1::Plan& plan, uint64_t steps) {
  if (steps == 0) return plan.ledger();
  return Advance(plan.ledger_after_first(), (steps - 1) * plan.batches_per_step());
}

std::vector<uint64_t> BatchesOf(const v1::Plan& plan, const v1::Member& member, uint64_t round) {
  if (round == 0) return {member.first_batches().begin(), member.first_batches().end()};
  std::vector<uint64_t> batches(member.batch_count());
  uint64_t n = (round - 1) * plan.batches_per_step() + member.batch_offset();
  for (uint64_t& batch : batches) batch = Nth(plan.ledger_after_first(), n++);
  return batches;
}

std::vector<uint32_t> EvenShares(uint32_t total, uint32_t holders) {
  std::vector<uint32_t> shares(holders, total / holders);
  for (uint32_t i = 0; i < total % holders; ++i) ++shares[i];
  return shares;
}

void AssignBatches(const v1::Settings& settings, const std::vector<std::vector<uint64_t>>& held,
                   v1::Plan& plan, std::vector<v1::Member>& members, std::vector<uint32_t> shares) {
  const v1::Ledger& ledger = plan.ledger();
  const auto holders = static_cast<uint32_t>(held.size());
  const bool global = settings.global_batches() > 0;
  const uint32_t total =
      global ? settings.global_batches() : settings.batches_per_replica() * holders;
  // With global_batches, a holder may keep only batches from this step's fixed range. Otherwise it
  // may keep any unused batch that an earlier quorum gave it.
  const uint64_t last = Nth(ledger, (global ? total : kMaxBatchesPerStep) - 1);
  if (shares.empty()) shares = EvenShares(total, holders);

  std::set<uint64_t> taken;
  // The holder that is furthest below its share comes first, and of those the one with the fewest.
  std::set<std::tuple<int, int, uint32_t>> by_load;
  uint32_t offset = 0;
  for (uint32_t i = 0; i < holders; ++i) {
    v1::Member& member = members[i];
    member.set_batch_offset(offset);
    member.set_batch_count(shares[i]);
    offset += member.batch_count();
    const bool fits = global ? !held[i].empty() : held[i].size() == member.batch_count();
    if (fits && Claim(ledger, held[i], last, taken)) {
      member.mutable_first_batches()->Add(held[i].begin(), held[i].end());
      member.set_kept(true);
    }
    const int load = member.first_batches_size();
    by_load.emplace(load - static_cast<int>(shares[i]), load, i);
  }

  // First count how many more batches each holder gets, and then hand them out in consecutive runs,
  // as later rounds will.
  std::vector<uint32_t> more(holders);
  for (size_t left = total - taken.size(); left > 0; --left) {
    auto lightest = by_load.extract(by_load.begin());
    auto& [beyond_share, load, holder] = lightest.value();
    ++more[holder];
    ++beyond_share;
    ++load;
    by_load.insert(std::move(lightest));
  }
  uint64_t n = 0;
  for (uint32_t i = 0; i < holders; ++i) {
    for (; more[i] > 0; ++n) {
      if (!taken.insert(Nth(ledger, n)).second) continue;
      members[i].add_first_batches(Nth(ledger, n));
      --more[i];
    }
    std::ranges::sort(*members[i].mutable_first_batches());
  }
  plan.set_batches_per_step(total);
  *plan.mutable_ledger_after_first() = Without(ledger, taken);
}

}  // namespace lightship::protocol
