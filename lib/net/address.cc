#include "lib/net/address.h"

#include <arpa/inet.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"

namespace lightship::net {
namespace {

constexpr size_t kMaxHostBytes = 253;  // DNS's limit.
constexpr size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path) - 1;

struct HostAndPort {
  absl::string_view host;
  std::optional<absl::string_view> port;
};

absl::Status Fault(absl::string_view what) { return absl::InvalidArgumentError(what); }

bool ConsumeWord(absl::string_view& text, absl::string_view word) {
  if (!absl::StartsWithIgnoreCase(text, word)) return false;
  text.remove_prefix(word.size());
  return true;
}

bool IsName(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  });
}

bool IsNumber(int family, const std::string& text) {
  in6_addr ignored{};
  return text.find('\0') == std::string::npos && inet_pton(family, text.c_str(), &ignored) == 1;
}

absl::StatusOr<Address> ParseUnix(absl::string_view path) {
  absl::ConsumePrefix(&path, "//");
  if (path.empty()) return Fault("it has no path");
  if (absl::StrContains(path, '\0')) return Fault("its path holds a zero byte");
  if (path.size() > kMaxPathBytes) {
    return Fault(absl::StrCat("a socket's path may have at most ", kMaxPathBytes, " bytes"));
  }
  return Address{.path = std::string(path)};
}

absl::StatusOr<HostAndPort> Split(absl::string_view text) {
  if (absl::ConsumePrefix(&text, "[")) {
    const size_t end = text.find(']');
    if (end == absl::string_view::npos) return Fault("its bracket is not closed");
    absl::string_view rest = text.substr(end + 1);
    if (rest.empty()) return HostAndPort{text.substr(0, end)};
    if (!absl::ConsumePrefix(&rest, ":")) return Fault("only a port may follow the bracket");
    return HostAndPort{text.substr(0, end), rest};
  }
  if (std::ranges::count(text, ':') != 1) return HostAndPort{text};
  const size_t colon = text.find(':');
  return HostAndPort{text.substr(0, colon), text.substr(colon + 1)};
}

// The zone of "fe80::1%eth0" names an interface, so it keeps its case.
absl::StatusOr<std::string> ParseIpv6(absl::string_view text) {
  const size_t percent = std::min(text.find('%'), text.size());
  const std::string number = absl::AsciiStrToLower(text.substr(0, percent));
  const absl::string_view zone = text.substr(percent);
  if (!IsNumber(AF_INET6, number) || (!zone.empty() && !IsName(zone.substr(1)))) {
    return Fault("its host is not an IPv6 number, which needs brackets before a port");
  }
  return absl::StrCat(number, zone);
}

absl::StatusOr<std::string> ParseHost(absl::string_view text) {
  if (text.empty()) return Fault("it has no host (0.0.0.0 listens on every interface)");
  if (text.size() > kMaxHostBytes) return Fault("its host is too long");
  if (absl::StrContains(text, ':')) return ParseIpv6(text);
  if (!IsName(text)) return Fault("its host may hold only letters, digits, '.', '-' and '_'");
  std::string host = absl::AsciiStrToLower(text);
  // The resolver would take a lone port, or "10.1", for some IPv4 number.
  if (host.find_first_not_of("0123456789.") == std::string::npos && !IsNumber(AF_INET, host)) {
    return Fault("its host is neither a name nor an IPv4 number");
  }
  return host;
}

absl::StatusOr<uint16_t> ParsePort(absl::string_view text) {
  uint32_t port = 0;
  if (!absl::SimpleAtoi(text, &port) || port > UINT16_MAX) {
    return Fault("its port is not a number from 0 to 65535");
  }
  return static_cast<uint16_t>(port);
}

absl::StatusOr<Address> Parse(absl::string_view text, std::optional<uint16_t> port) {
  if (text.empty()) return Fault("it is empty");
  if (ConsumeWord(text, "unix:")) return ParseUnix(absl::StripLeadingAsciiWhitespace(text));
  for (const char* scheme : {"http://", "grpc://", "tcp://"}) {
    if (ConsumeWord(text, scheme)) break;
  }
  // Ignoring https:// would let someone believe that it had turned on TLS.
  if (absl::StrContains(text, "://")) return Fault("its scheme is not supported");
  absl::ConsumeSuffix(&text, "/");
  if (absl::StrContains(text, '/')) return Fault("it has a path");
  ASSIGN_OR_RETURN(const HostAndPort parts, Split(text));
  ASSIGN_OR_RETURN(std::string host, ParseHost(absl::StripAsciiWhitespace(parts.host)));
  if (parts.port) {
    ASSIGN_OR_RETURN(port, ParsePort(*parts.port));
  }
  if (!port) return Fault("it has no port");
  return Address{.host = std::move(host), .port = *port};
}

}  // namespace

bool Address::is_local() const {
  in_addr number = {};
  const bool loopback = inet_pton(AF_INET, host.c_str(), &number) == 1 &&
                        ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  return loopback || is_unix() || host == "::1" || host == "localhost";
}

bool Address::is_name() const {
  return !is_unix() && !absl::StrContains(host, ':') && !IsNumber(AF_INET, host);
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size() - 1);
  return base::Printable(name.data());
}

std::string Address::ToString() const {
  if (is_unix()) return absl::StrCat(absl::StartsWith(path, "//") ? "unix://" : "unix:", path);
  if (absl::StrContains(host, ':')) return absl::StrCat("[", host, "]:", port);
  return absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> ParseAddress(absl::string_view text, std::optional<uint16_t> default_port) {
  absl::StatusOr<Address> address = Parse(absl::StripAsciiWhitespace(text), default_port);
  if (address.ok()) return address;
  return Fault(absl::StrCat(base::Quoted(text), " is not an address: ", address.status().message(),
                            "; write it like host:29510, [::1]:29510 or unix:/path"));
}

absl::StatusOr<std::vector<Address>> ParseAddresses(absl::string_view text, uint16_t default_port) {
  std::vector<Address> addresses;
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    ASSIGN_OR_RETURN(Address address, ParseAddress(item, default_port));
    addresses.push_back(std::move(address));
  }
  if (addresses.empty()) {
    return Fault(absl::StrCat(base::Quoted(text), " holds no address; write it like host:",
                              default_port, ", with commas between several"));
  }
  return addresses;
}

}  // namespace lightship::net
