#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/base/clock.h"
#include "lib/base/mutex.h"

namespace lightship::server {

// Requests to one HTTPS server, over connections that are kept open. It uses no proxy and follows
// no redirect, so the token goes nowhere else. Thread-safe.
class HttpsClient {
 public:
  struct Settings {
    std::string origin;      // "https://host:port".
    std::string ca_file;     // The only authority that is trusted.
    std::string token_file;  // A bearer token. Read for each request, since it rotates.
    Duration timeout{};
  };

  struct Request {
    const char* method = "GET";
    std::string path;
    std::string json;  // The body, if any.
    const char* accept = "application/json";
    // It is held back only by a Retry-After that was the answer to an urgent request.
    bool urgent = false;
  };

  struct Response {
    int code = 0;
    std::string body;
    // A connection broke and the request was sent again, so the server may have had it twice.
    bool resent = false;
  };

  explicit HttpsClient(Settings settings);

  // Any answer is a Response, whatever its code. No error holds the token. After an answer with
  // Retry-After, a request waits for that time to pass, or fails unsent if that would take long.
  absl::StatusOr<Response> Send(const Request& request);

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  absl::Status AwaitRetryTime(const Request& request);
  Handle TakeHandle();

  const Settings settings_;
  base::Mutex mutex_;
  // Handles with an open connection. The peak number of concurrent requests bounds it.
  std::vector<Handle> idle_ ABSL_GUARDED_BY(mutex_);
  Time retry_at_ ABSL_GUARDED_BY(mutex_);
  Time urgent_retry_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lightship::server
