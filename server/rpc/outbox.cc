#include "server/rpc/outbox.h"

#include <utility>

#include "lib/base/invariant.h"
#include "lib/protocol/common/limits.h"

namespace lightship::server {

void Outbox::Add(const v1::SessionResponse& response) {
  const size_t size = response.ByteSizeLong();
  if (batches_.empty() || batches_.back().size() + size > protocol::kMaxMessageBytes) {
    batches_.emplace_back();
  }
  // Two serialised messages in a row are one message with the repeated fields of both.
  INVARIANT(response.AppendToString(&batches_.back()));
  bytes_ += size;
}

std::string Outbox::Take() {
  std::string batch = std::move(batches_.front());
  batches_.pop_front();
  bytes_ -= batch.size();
  return batch;
}

}  // namespace lightship::server
