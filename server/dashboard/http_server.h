#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/net/credentials.h"
#include "server/rpc/listener.h"
#include "server/rpc/server_tls.h"

struct MHD_Daemon;

namespace lightship::server {

inline constexpr uint16_t kDefaultHttpPort = 29512;

struct HttpRequest {
  // Each is empty if the request has no such value.
  std::string Parameter(const std::string& name) const;
  std::string Header(const std::string& lower_case_name) const;
  std::string BearerToken() const;

  std::string method;
  std::string path;
  std::map<std::string, std::string> parameters;
  std::map<std::string, std::string> headers;
  std::string body;
};

struct HttpResponse {
  std::string content_type;
  std::string body;
};

// A small HTTP/1.1 server with bounded connections and requests. One thread of low priority answers
// them all, so that no amount of reading takes more than an idle core.
class HttpServer {
 public:
  // An error becomes the matching HTTP status, with its message as plain text.
  using Handler = std::function<absl::StatusOr<HttpResponse>(const HttpRequest&)>;

  struct Options {
    // With an authority, clients need a certificate from it. Renewed files are picked up.
    net::TlsFiles tls;
    // If this is set and there is no TLS, a request's Host must be an IP address, localhost, the
    // machine's name or one of these. That stops DNS rebinding, in which a web page points its own
    // name at a server that asks for no credentials, and uses it through the browser.
    std::optional<std::vector<std::string>> hosts;
  };

  // Listens on one address, or on several with commas. Null if `addresses` is blank or "off".
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::string& addresses);

  // `handler` is called on the server's thread until the destructor returns, with GET, HEAD or a
  // POST of JSON that no other site's page has sent.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(std::unique_ptr<Listener> listener,
                                                           Options options, Handler handler);
  ~HttpServer();

  // The URL of the first address, with the real port.
  const std::string& url() const { return url_; }

 private:
  struct Callbacks;

  HttpServer() = default;
  absl::Status StartDaemon();
  // Hands a new connection to libmicrohttpd. Runs on the listener's thread.
  void Serve(int fd, RenewableKeys& renewable);
  absl::Status Admit(const HttpRequest& request) const;

  Options options_;
  net::TlsKeys keys_;
  Handler handler_;
  std::string url_;
  std::unique_ptr<Listener> listener_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace lightship::server
