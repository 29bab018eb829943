#pragma once

#include <cstddef>
#include <list>
#include <string>

#include "lightship/v1/session.pb.h"

namespace lightship::server {

// The deliveries that wait for one stream, packed in order into as few messages as the limit on
// their size allows.
class Outbox {
 public:
  void Add(const v1::SessionResponse& response);

  // The next SessionResponse, serialised. There must be one.
  std::string Take();

  bool empty() const { return batches_.empty(); }
  size_t bytes() const { return bytes_; }

 private:
  std::list<std::string> batches_;
  size_t bytes_ = 0;
};

}  // namespace lightship::server
