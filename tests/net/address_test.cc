#include "lib/net/address.h"

#include <string>
#include <utility>
#include <vector>

#include "tests/support/loopback.h"
#include "tests/support/status_matchers.h"

namespace lightship::net {
namespace {

using test::Fails;
using Cases = std::vector<std::pair<std::string, std::string>>;

TEST(Address, ReadsWhatPeopleTypeAndWhatItWrites) {
  for (const auto& [typed, written] : Cases{
           {"node-1:80", "node-1:80"},
           {"  HTTP://Node_1.Example:80/\n", "node_1.example:80"},
           {"grpc://10.0.0.1", "10.0.0.1:7"},
           {"node : 0", "node:0"},
           {"[::1]:65535", "[::1]:65535"},
           {"[::1]", "[::1]:7"},
           {"FE80::A%Eth0", "[fe80::a%Eth0]:7"},
           {"UNIX:/run/My Job.sock ", "unix:/run/My Job.sock"},
           {"unix:///run/a", "unix:/run/a"},
           {"unix:////a", "unix:////a"},
           {"unix:a.sock", "unix:a.sock"},
       }) {
    ASSERT_OK_AND_ASSIGN(const Address address, ParseAddress(typed, 7));
    EXPECT_EQ(address.ToString(), written);
    EXPECT_EQ(ParseAddress(written).value(), address) << written;
  }
}

TEST(Address, NamesTheFaultAndShowsTheRightForm) {
  for (const auto& [typed, fault] : Cases{
           {" ", "it is empty"},
           {"node", "it has no port"},
           {":80", "it has no host"},
           {"29510", "neither a name nor an IPv4 number"},
           {"10.0.0.256:80", "neither a name nor an IPv4 number"},
           {"node:", "port is not a number"},
           {"node:65536", "port is not a number"},
           {"node:-1", "port is not a number"},
           {"a b:80", "may hold only letters"},
           {"::1:29510", "needs brackets"},
           {std::string("[::1\0]:80", 9), "not an IPv6 number"},
           {"[::1:80", "bracket is not closed"},
           {"[::1]80", "only a port may follow"},
           {"https://node:80", "scheme is not supported"},
           {"node:80/status", "it has a path"},
           {std::string(300, 'a') + ":80", "host is too long"},
           {"unix:", "it has no path"},
           {"unix:/" + std::string(107, 'a'), "at most 107 bytes"},
       }) {
    EXPECT_THAT(ParseAddress(typed), Fails(absl::StatusCode::kInvalidArgument, fault)) << typed;
    EXPECT_THAT(ParseAddress(typed),
                Fails(absl::StatusCode::kInvalidArgument, "write it like host:29510"))
        << typed;
  }
}

TEST(Address, ReadsLists) {
  EXPECT_EQ(ParseAddresses("a:1, b ,::1,", 7).value(),
            (std::vector<Address>{{"a", 1}, {"b", 7}, {"::1", 7}}));
  EXPECT_THAT(ParseAddresses("a:1,b:x", 7), Fails(absl::StatusCode::kInvalidArgument, "\"b:x\""));
  EXPECT_THAT(ParseAddresses(" , ", 7),
              Fails(absl::StatusCode::kInvalidArgument, "holds no address"));
}

TEST(Address, FindsTheLocalHostThatReachesATarget) {
  const test::ReservedPort target;
  EXPECT_EQ(LocalHostFor({"127.0.0.1", target.port()}).value(), "127.0.0.1");
  EXPECT_EQ(LocalHostFor({.path = "a.sock"}).value(), "127.0.0.1");
}

}  // namespace
}  // namespace lightship::net
