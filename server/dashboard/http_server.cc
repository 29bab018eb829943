#include "server/dashboard/http_server.h"

#include <arpa/inet.h>
#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <microhttpd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::server {
namespace {

constexpr unsigned kMostConnections = 128;
constexpr unsigned kIdleSeconds = 10;
constexpr size_t kMostBodyBytes = 4096;
constexpr int kNiceness = 10;

using Fields = std::map<std::string, std::string>;

// The page may load and call nothing but this server, and no other page may frame it.
constexpr std::array<std::pair<const char*, const char*>, 5> kStandingHeaders = {{
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
     "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
    {"X-Content-Type-Options", "nosniff"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"Referrer-Policy", "same-origin"},
    {"Cache-Control", "no-store"},
}};

std::string Lookup(const Fields& fields, const std::string& name) {
  const auto found = fields.find(name);
  return found == fields.end() ? "" : found->second;
}

unsigned HttpCode(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return MHD_HTTP_OK;
    case absl::StatusCode::kInvalidArgument:
      return MHD_HTTP_BAD_REQUEST;
    case absl::StatusCode::kUnauthenticated:
      return MHD_HTTP_UNAUTHORIZED;
    case absl::StatusCode::kPermissionDenied:
      return MHD_HTTP_FORBIDDEN;
    case absl::StatusCode::kNotFound:
      return MHD_HTTP_NOT_FOUND;
    case absl::StatusCode::kUnimplemented:
      return MHD_HTTP_NOT_IMPLEMENTED;
    case absl::StatusCode::kOutOfRange:
      return MHD_HTTP_CONTENT_TOO_LARGE;
    default:
      return MHD_HTTP_SERVICE_UNAVAILABLE;
  }
}

MHD_Result Respond(MHD_Connection* connection, absl::StatusOr<HttpResponse> result) {
  const unsigned code = HttpCode(result.status());
  if (!result.ok()) {
    result = HttpResponse{"text/plain; charset=utf-8",
                          base::Printable(result.status().message()) + "\n"};
  }
  MHD_Response* response = MHD_create_response_from_buffer(result->body.size(), result->body.data(),
                                                           MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, "Content-Type", result->content_type.c_str());
  for (const auto& [name, value] : kStandingHeaders) MHD_add_response_header(response, name, value);
  if (code == MHD_HTTP_UNAUTHORIZED)
    MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
  const MHD_Result queued = MHD_queue_response(connection, code, response);
  MHD_destroy_response(response);
  return queued;
}

Fields FieldsOf(MHD_Connection* connection, MHD_ValueKind kind) {
  Fields fields;
  MHD_get_connection_values(
      connection, kind,
      [](void* into, MHD_ValueKind, const char* name, const char* value) {
        static_cast<Fields*>(into)->emplace(absl::AsciiStrToLower(name), value ? value : "");
        return MHD_YES;
      },
      &fields);
  return fields;
}

bool HasTrustedCertificate(MHD_Connection* connection) {
  const MHD_ConnectionInfo* info =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION);
  std::string purpose = GNUTLS_KP_TLS_WWW_CLIENT;
  gnutls_typed_vdata_st wanted = {.type = GNUTLS_DT_KEY_PURPOSE_OID,
                                  .data = reinterpret_cast<unsigned char*>(purpose.data())};
  unsigned faults = 0;
  return info != nullptr &&
         gnutls_certificate_verify_peers(static_cast<gnutls_session_t>(info->tls_session), &wanted,
                                         1, &faults) == 0 &&
         faults == 0;
}

bool IsOwnName(const std::string& header, const std::vector<std::string>& names) {
  const absl::StatusOr<net::Address> address = net::ParseAddress(header, kDefaultHttpPort);
  if (!address.ok() || address->is_unix()) return false;
  const std::string& host = address->host;
  in6_addr number = {};
  return inet_pton(AF_INET, host.c_str(), &number) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &number) == 1 ||
         std::ranges::any_of(names, [&](const auto& n) { return absl::EqualsIgnoreCase(n, host); });
}

// A page of another site can send JSON only after a preflight request, which is never granted.
absl::Status CheckSameSite(const HttpRequest& request) {
  if (!absl::StartsWithIgnoreCase(request.Header("content-type"), "application/json")) {
    return absl::PermissionDeniedError("a POST must have the Content-Type application/json");
  }
  // Prefer Sec-Fetch-Site, which only older browsers leave out. Unlike comparing Origin with Host,
  // it also works behind a proxy that rewrites Host.
  const std::string site = request.Header("sec-fetch-site");
  const std::string origin = request.Header("origin");
  const bool same = site.empty()
                        ? origin.empty() || absl::EndsWith(origin, "://" + request.Header("host"))
                        : site == "same-origin";
  return same ? absl::OkStatus() : absl::PermissionDeniedError("another site's page sent this");
}

}  // namespace

std::string HttpRequest::Parameter(const std::string& name) const {
  return Lookup(parameters, name);
}

std::string HttpRequest::Header(const std::string& lower_case_name) const {
  return Lookup(headers, lower_case_name);
}

std::string HttpRequest::BearerToken() const {
  constexpr absl::string_view kScheme = "bearer ";
  const std::string value = Header("authorization");
  return absl::StartsWithIgnoreCase(value, kScheme) ? base::Trimmed(value.substr(kScheme.size()))
                                                    : "";
}

struct HttpServer::Callbacks {
  // Called once with the headers, then for each piece of the body, and then with nothing.
  static MHD_Result OnRequest(void* self, MHD_Connection* connection, const char* path,
                              const char* method, const char*, const char* piece, size_t* size,
                              void** state) {
    [[maybe_unused]] thread_local const int lowered =  // On Linux, 0 is the calling thread alone.
        setpriority(PRIO_PROCESS, 0, std::max(getpriority(PRIO_PROCESS, 0), kNiceness));
    const HttpServer& server = *static_cast<HttpServer*>(self);
    if (*state != nullptr) {
      HttpRequest& request = *static_cast<HttpRequest*>(*state);
      if (*size == 0) return Respond(connection, server.handler_(request));
      request.body.append(piece, std::exchange(*size, 0));
      return request.body.size() <= kMostBodyBytes ? MHD_YES : MHD_NO;
    }
    if (!server.keys_.ca.empty() && !HasTrustedCertificate(connection)) {
      return Respond(connection,
                     absl::PermissionDeniedError("this needs a client certificate from the "
                                                 "authority in --tls-client-ca"));
    }
    HttpRequest request = {.method = method,
                           .path = path,
                           .parameters = FieldsOf(connection, MHD_GET_ARGUMENT_KIND),
                           .headers = FieldsOf(connection, MHD_HEADER_KIND)};
    if (absl::Status admitted = server.Admit(request); !admitted.ok()) {
      return Respond(connection, std::move(admitted));
    }
    *state = new HttpRequest(std::move(request));
    return MHD_YES;
  }

  static void OnDone(void*, MHD_Connection*, void** state, MHD_RequestTerminationCode) {
    delete static_cast<HttpRequest*>(std::exchange(*state, nullptr));
  }
};

absl::Status HttpServer::Admit(const HttpRequest& request) const {
  const std::string host = request.Header("host");
  if (options_.hosts && !keys_.any() && !host.empty() && !IsOwnName(host, *options_.hosts)) {
    return absl::PermissionDeniedError(
        absl::StrCat("this server asks for no token, so it does not answer as ", base::Quoted(host),
                     ". Call it by its IP address, or allow the name with --http-host"));
  }
  size_t length = 0;
  if (absl::SimpleAtoi(request.Header("content-length"), &length) && length > kMostBodyBytes) {
    return absl::OutOfRangeError(absl::StrCat("a body may have ", kMostBodyBytes, " bytes"));
  }
  if (request.method == "POST") return CheckSameSite(request);
  if (request.method == "GET" || request.method == "HEAD") return absl::OkStatus();
  return absl::UnimplementedError("use GET, HEAD or POST");
}

absl::StatusOr<std::unique_ptr<Listener>> HttpServer::Bind(const std::string& addresses) {
  if (const std::string word = base::Keyword(addresses); word.empty() || word == "off") {
    return std::unique_ptr<Listener>();
  }
  const auto parsed = net::ParseAddresses(addresses, kDefaultHttpPort);
  RETURN_IF_ERROR(base::Annotate(parsed.status(), "--http"));
  auto listener = Listener::Bind(*parsed);
  RETURN_IF_ERROR(base::Annotate(listener.status(), "--http"));
  return listener;
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(std::unique_ptr<Listener> listener,
                                                              Options options, Handler handler) {
  std::unique_ptr<HttpServer> server(new HttpServer);
  ASSIGN_OR_RETURN(server->keys_, net::LoadTls(options.tls));
  if (options.hosts) {
    for (std::string& name : *options.hosts) {
      const auto parsed = net::ParseAddress(name, kDefaultHttpPort);
      RETURN_IF_ERROR(base::Annotate(parsed.status(), "--http-host"));
      name = parsed->host;
    }
    options.hosts->insert(options.hosts->end(), {"localhost", net::HostName()});
  }
  server->options_ = std::move(options);
  server->handler_ = std::move(handler);

  RETURN_IF_ERROR(server->StartDaemon());

  net::Address address = listener->addresses().front();
  if (address.is_wildcard()) address.host = net::HostName();
  server->url_ = address.is_unix() ? address.ToString()
                                   : absl::StrCat(server->keys_.any() ? "https://" : "http://",
                                                  address.ToString(), "/");
  server->listener_ = std::move(listener);
  server->listener_->Accept(
      [self = server.get(), renewable = RenewableKeys(server->options_.tls, server->keys_)](
          int fd) mutable { self->Serve(fd, renewable); });
  return server;
}

absl::Status HttpServer::StartDaemon() {
  std::string versions = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";
  std::vector<MHD_OptionItem> settings = {{MHD_OPTION_CONNECTION_LIMIT, kMostConnections, nullptr},
                                          {MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, nullptr}};
  if (keys_.any()) {
    settings.insert(settings.end(), {{MHD_OPTION_HTTPS_MEM_CERT, 0, keys_.cert.data()},
                                     {MHD_OPTION_HTTPS_MEM_KEY, 0, keys_.key.data()},
                                     {MHD_OPTION_HTTPS_PRIORITIES, 0, versions.data()}});
  }
  if (!keys_.ca.empty()) settings.push_back({MHD_OPTION_HTTPS_MEM_TRUST, 0, keys_.ca.data()});
  settings.push_back({MHD_OPTION_END, 0, nullptr});
  // Not select, since a lighthouse's descriptors run into the thousands.
  const unsigned flags = MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC | MHD_USE_NO_LISTEN_SOCKET |
                         (keys_.any() ? MHD_USE_TLS : MHD_NO_FLAG);
  daemon_ = MHD_start_daemon(flags, 0, nullptr, nullptr, Callbacks::OnRequest, this,
                             MHD_OPTION_NOTIFY_COMPLETED, Callbacks::OnDone, nullptr,
                             MHD_OPTION_ARRAY, settings.data(), MHD_OPTION_END);
  if (daemon_ == nullptr) {
    return absl::UnavailableError("the HTTP server did not start; --http off does without it");
  }
  return absl::OkStatus();
}

void HttpServer::Serve(int fd, RenewableKeys& renewable) {
  // libmicrohttpd cannot change a running daemon's keys, so restart it. Clients that this cuts off
  // try again.
  if (renewable.Renew() || daemon_ == nullptr) {
    if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
    keys_ = renewable.current();
    if (!StartDaemon().ok()) {
      close(fd);
      return;
    }
  }
  sockaddr_storage peer = {};
  socklen_t size = sizeof(peer);
  getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size);
  // libmicrohttpd closes the socket if it cannot take it.
  MHD_add_connection(daemon_, fd, reinterpret_cast<sockaddr*>(&peer), size);
}

HttpServer::~HttpServer() {
  listener_.reset();
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace lightship::server
