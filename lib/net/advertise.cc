#include "lib/net/advertise.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lib/base/status_macros.h"
#include "lib/base/text.h"
#include "lib/net/resolve.h"

namespace lightship::net {
namespace {

// An IPv4 or IPv6 number, in the order of its bytes on the wire.
struct IpNumber {
  int family = AF_INET;
  std::array<uint8_t, sizeof(in6_addr)> bytes = {};

  size_t bits() const { return 8 * (family == AF_INET ? sizeof(in_addr) : sizeof(in6_addr)); }
  bool bit(size_t index) const { return (bytes[index / 8] >> (7 - index % 8) & 1) != 0; }
};

struct Subnet {
  IpNumber base;
  size_t length = 0;

  bool contains(const IpNumber& number) const {
    if (number.family != base.family) return false;
    for (size_t i = 0; i < length; ++i) {
      if (number.bit(i) != base.bit(i)) return false;
    }
    return true;
  }
};

struct InterfaceAddress {
  std::string interface;
  IpNumber number;
  std::string host;
  bool loopback = false;
};

// The addresses that could be advertised, best first: loopback comes last, and IPv6 after IPv4. An
// IPv6 link-local one is of no use, since a peer would have to add the name of its own interface.
absl::StatusOr<std::vector<InterfaceAddress>> ListInterfaceAddresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return SystemError("cannot list the network interfaces", errno);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<InterfaceAddress> all;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    IpNumber number{.family = entry->ifa_addr->sa_family};
    if (number.family == AF_INET) {
      const in_addr& v4 = reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
      std::copy_n(reinterpret_cast<const uint8_t*>(&v4), sizeof v4, number.bytes.begin());
    } else if (number.family == AF_INET6) {
      const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_addr;
      if (IN6_IS_ADDR_LINKLOCAL(&v6)) continue;
      std::ranges::copy(v6.s6_addr, number.bytes.begin());
    } else {
      continue;
    }
    std::array<char, INET6_ADDRSTRLEN> text = {};
    inet_ntop(number.family, number.bytes.data(), text.data(), text.size());
    all.push_back({entry->ifa_name, number, text.data(), Address{.host = text.data()}.is_local()});
  }
  std::ranges::stable_sort(all, {}, [](const InterfaceAddress& each) {
    return std::pair(each.loopback, each.number.family != AF_INET);
  });
  return all;
}

// The best of this machine's addresses that is `wanted`. `where` describes those.
template <typename Predicate>
absl::StatusOr<std::string> OwnAddress(const std::string& where, Predicate wanted) {
  ASSIGN_OR_RETURN(const std::vector<InterfaceAddress> all, ListInterfaceAddresses());
  if (const auto found = std::ranges::find_if(all, wanted); found != all.end()) return found->host;
  std::vector<std::string> others;
  others.reserve(all.size());
  for (const InterfaceAddress& each : all) {
    others.push_back(absl::StrCat(each.host, " on ", base::Printable(each.interface)));
  }
  return absl::FailedPreconditionError(
      absl::StrCat("this machine has no address ", where, " that is up and not link-local; it has ",
                   others.empty() ? "none" : base::ListOf(others)));
}

std::optional<Subnet> ParseSubnet(absl::string_view text) {
  const std::pair<std::string, absl::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('/', 1));
  Subnet subnet{.base = {.family = absl::StrContains(parts.first, ':') ? AF_INET6 : AF_INET}};
  const bool valid =
      !absl::StrContains(parts.first, '\0') &&
      inet_pton(subnet.base.family, parts.first.c_str(), subnet.base.bytes.data()) == 1 &&
      absl::SimpleAtoi(parts.second, &subnet.length) && subnet.length <= subnet.base.bits();
  return valid ? std::optional(subnet) : std::nullopt;
}

// The address that an interface or a subnet stands for, or nothing if `text` is neither.
std::optional<absl::StatusOr<std::string>> HostOnNetwork(absl::string_view text) {
  if (absl::StartsWith(text, "[") && absl::ConsumeSuffix(&text, "]")) text.remove_prefix(1);
  if (const std::optional<Subnet> subnet = ParseSubnet(text)) {
    return OwnAddress("in " + base::Quoted(text),
                      [&](const InterfaceAddress& each) { return subnet->contains(each.number); });
  }
  // The kernel would take "eth0:29510" for eth0.
  const bool plain = text.find_first_of(absl::string_view(":\0", 2)) == absl::string_view::npos;
  if (!plain || text.size() >= IFNAMSIZ || if_nametoindex(std::string(text).c_str()) == 0) {
    return std::nullopt;
  }
  return OwnAddress("on " + base::Quoted(text),
                    [&](const InterfaceAddress& each) { return each.interface == text; });
}

// The interface of the first IPv4 default route, or an empty string.
std::string DefaultRouteInterface() {
  constexpr size_t kMaskColumn = 7;
  std::ifstream routes("/proc/thread-self/net/route");
  for (std::string line; std::getline(routes, line);) {
    const std::vector<absl::string_view> columns = absl::StrSplit(line, '\t');
    if (columns.size() > kMaskColumn && columns[kMaskColumn] == "00000000") {
      return std::string(columns[0]);
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<Address> AdvertisedAddress(absl::string_view setting, uint16_t default_port) {
  setting = absl::StripAsciiWhitespace(setting);
  const size_t colon = std::min(setting.rfind(':'), setting.size());
  for (const size_t end : {setting.size(), colon}) {
    const std::optional<absl::StatusOr<std::string>> host = HostOnNetwork(setting.substr(0, end));
    if (!host) continue;
    RETURN_IF_ERROR(host->status());
    return ParseAddress(absl::StrCat("[", **host, "]", setting.substr(end)), default_port);
  }
  absl::StatusOr<Address> address = ParseAddress(setting, default_port);
  if (!address.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        address.status().message(), ", or give an interface or a subnet like 10.1.0.0/16"));
  }
  if (address->is_wildcard()) {
    return absl::InvalidArgumentError(absl::StrCat(
        base::Quoted(setting), " is not a host at which others can reach this machine"));
  }
  address->host = ReachableHost(address->host);
  return address;
}

absl::StatusOr<std::string> AdvertisedHost(absl::string_view setting) {
  ASSIGN_OR_RETURN(Address address, AdvertisedAddress(setting, 0));
  if (!address.is_unix()) return std::move(address.host);
  return absl::InvalidArgumentError(
      absl::StrCat(base::Quoted(setting), " is not a host at which others can reach this machine"));
}

std::string InterfaceOf(const std::string& host) {
  const auto all = ListInterfaceAddresses().value_or(std::vector<InterfaceAddress>());
  const auto found = std::ranges::find(all, host, &InterfaceAddress::host);
  return found == all.end() ? "" : found->interface;
}

bool IsOwnName(absl::string_view host) {
  const std::string own = HostName();
  const auto extends = [](absl::string_view longer, absl::string_view shorter) {
    return absl::StartsWithIgnoreCase(absl::StrCat(longer, "."), absl::StrCat(shorter, "."));
  };
  return !extends(host, "localhost") && (extends(host, own) || extends(own, host));
}

std::string ReachableHost(const std::string& host) {
  if (!IsOwnName(host)) return host;
  const absl::StatusOr<std::vector<Endpoint>> endpoints = Resolve({.host = host});
  const auto loopback = [](const Endpoint& endpoint) {
    return ToAddress(endpoint).value_or(Address()).is_local();
  };
  if (!endpoints.ok() || !std::ranges::all_of(*endpoints, loopback)) return host;
  auto all = ListInterfaceAddresses().value_or(std::vector<InterfaceAddress>());
  std::erase_if(all, [](const InterfaceAddress& each) { return each.loopback; });
  if (all.empty()) return host;
  const auto routed = std::ranges::find(all, DefaultRouteInterface(), &InterfaceAddress::interface);
  return routed != all.end() ? routed->host : all.front().host;
}

}  // namespace lightship::net
