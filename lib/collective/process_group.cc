#include "lightship/process_group.h"

#include "lib/collective/collective.h"

namespace lightship {

using collective::Kind;

Work ProcessGroup::Allreduce(Tensor tensor, ReduceOp op) {
  return Submit({.kind = Kind::kAllreduce, .input = tensor, .output = tensor, .op = op});
}

Work ProcessGroup::Allreduce(Tensor tensor, ReduceOp op, double weight) {
  return Submit(
      {.kind = Kind::kAllreduce, .input = tensor, .output = tensor, .op = op, .weight = weight});
}

Work ProcessGroup::Allgather(Tensor output, Tensor input) {
  return Submit({.kind = Kind::kAllgather, .input = input, .output = output});
}

Work ProcessGroup::ReduceScatter(Tensor output, Tensor input, ReduceOp op) {
  return Submit({.kind = Kind::kReduceScatter, .input = input, .output = output, .op = op});
}

Work ProcessGroup::Broadcast(Tensor tensor, int root) {
  return Submit({.kind = Kind::kBroadcast, .input = tensor, .output = tensor, .root = root});
}

Work ProcessGroup::Barrier() { return Submit({.kind = Kind::kBarrier}); }

}  // namespace lightship
