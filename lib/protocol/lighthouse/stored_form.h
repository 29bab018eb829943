#pragma once

#include <cstddef>

#include "lightship/v1/record.pb.h"

// What the store gets of a job's record. It gets no secret of a job with `encrypt`. Of an epoch
// with more than `most_ranks`, it gets neither the secret nor the ranks' incarnations and
// addresses, only their births. Those tell a new leader which processes are the members, and by
// rule 9 it tells no rank to connect in such an epoch.
namespace lightship::protocol {

void ClearSecrets(v1::JobRecord& record);

// `record` is left as it was. It is changed meanwhile, so that the ranks need not be copied.
v1::JobRecord StoredForm(v1::JobRecord& record, size_t most_ranks);

// The size of a member of `plan` in that form.
size_t StoredBytes(v1::Member& member, const v1::Plan& plan, size_t most_ranks);

}  // namespace lightship::protocol
