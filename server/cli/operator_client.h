#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/net/dialer.h"
#include "lightship/v1/agent.pb.h"
#include "lightship/v1/operator.pb.h"
#include "lightship/v1/status.pb.h"

namespace grpc {
class ClientContext;
class Status;
}  // namespace grpc

namespace lightship::cli {

// Calls the operator's or the agent's API of whichever lighthouse leads. Each call blocks, and goes
// on trying through failovers until the deadline.
class OperatorClient {
 public:
  using Targets = google::protobuf::RepeatedPtrField<v1::Target>;

  // `addresses` has one, or several with commas.
  static absl::StatusOr<OperatorClient> Make(const std::string& addresses, const net::TlsFiles& tls,
                                             const std::string& token_file, Time deadline);

  absl::StatusOr<v1::DrainResponse> Drain(const v1::Selector& selector);
  absl::StatusOr<v1::EvictResponse> Evict(const v1::Selector& selector);
  absl::StatusOr<v1::SetCordonResponse> SetCordon(const v1::SetCordonRequest& request);
  absl::StatusOr<v1::GetStatusResponse> Status(const v1::GetStatusRequest& request);
  absl::StatusOr<v1::ListEventsResponse> Events(const v1::ListEventsRequest& request);
  absl::StatusOr<v1::MeetResponse> Meet(const v1::MeetRequest& request);

  void set_token(std::string token) { token_ = std::move(token); }
  void set_deadline(Time deadline) { deadline_ = deadline; }
  bool expired() const { return Clock::now() >= deadline_; }

 private:
  OperatorClient(std::vector<net::Address> addresses, const net::TlsFiles& tls, Time deadline);

  // Searches, from `start` on, for a server that answers.
  absl::StatusOr<net::Dialer::Connection> Connect(Time start);

  template <typename Response, typename Request, typename Stub>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request);

  std::vector<net::Address> addresses_;
  size_t next_ = 0;                    // The address that is first in the next search.
  std::optional<net::Target> leader_;  // If this is known, it comes before them all.
  std::unique_ptr<net::NameCache> names_;
  std::unique_ptr<net::Dialer> dialer_;
  std::optional<net::Dialer::Connection> kept_;  // The one that gave the last answer.
  std::string token_;
  Time deadline_;
};

}  // namespace lightship::cli
