#include "lib/protocol/lighthouse/stored_form.h"

#include <cstdint>
#include <deque>
#include <utility>

namespace lightship::protocol {
namespace {

using Members = google::protobuf::RepeatedPtrField<v1::Member>;

bool IsLarge(const v1::Plan& plan, const v1::Member& member, size_t most_ranks) {
  return size_t{plan.members()} * member.ranks_size() > most_ranks;
}

// While this lives, the member has `births` in place of `ranks`.
class BirthsOnly {
 public:
  explicit BirthsOnly(v1::Member& member) : member_(member) {
    ranks_.Swap(member.mutable_ranks());
    uint64_t last = 0;
    for (const v1::Endpoint& rank : ranks_) {
      member.add_births(static_cast<int64_t>(rank.birth() - std::exchange(last, rank.birth())));
    }
  }
  BirthsOnly(const BirthsOnly&) = delete;
  BirthsOnly& operator=(const BirthsOnly&) = delete;
  ~BirthsOnly() {
    member_.clear_births();
    ranks_.Swap(member_.mutable_ranks());
  }

 private:
  v1::Member& member_;
  google::protobuf::RepeatedPtrField<v1::Endpoint> ranks_;
};

}  // namespace

void ClearSecrets(v1::JobRecord& record) {
  record.clear_secret();
  if (record.has_prepared()) record.mutable_prepared()->clear_secret();
}

v1::JobRecord StoredForm(v1::JobRecord& record, size_t most_ranks) {
  std::deque<BirthsOnly> shortened;
  const auto shorten = [&](Members& members, const v1::Plan& plan) {
    if (members.empty() || !IsLarge(plan, members[0], most_ranks)) return false;
    for (v1::Member& member : members) shortened.emplace_back(member);
    return true;
  };
  const bool large = shorten(*record.mutable_members(), record.plan());
  const bool next_is_large =
      record.has_prepared() &&
      shorten(*record.mutable_prepared()->mutable_members(), record.prepared().plan());
  for (v1::PastEpoch& past : *record.mutable_past())
    shorten(*past.mutable_unclaimed(), past.plan());
  v1::JobRecord stored = record;
  if (large) stored.clear_secret();
  if (next_is_large) stored.mutable_prepared()->clear_secret();
  if (stored.settings().encrypt()) ClearSecrets(stored);
  return stored;
}

size_t StoredBytes(v1::Member& member, const v1::Plan& plan, size_t most_ranks) {
  if (!IsLarge(plan, member, most_ranks)) return member.ByteSizeLong();
  const BirthsOnly shortened(member);
  return member.ByteSizeLong();
}

}  // namespace lightship::protocol
