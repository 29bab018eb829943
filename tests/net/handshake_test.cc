#include "lib/net/handshake.h"

#include <string>

#include "tests/support/status_matchers.h"

namespace lightship::net {
namespace {

using test::Fails;

class Handshake : public testing::Test {
 protected:
  const ConnectionKey initiator_ = {"job", 5, "secret", Purpose::kGradients, "a/0"};
  const ConnectionKey acceptor_ = {"job", 5, "secret", Purpose::kLane, "b/0"};
  const Hello hello_ = MakeHello(initiator_, "b/0", std::string(kNonceBytes, 'n'));
};

TEST_F(Handshake, BothEndsAcceptEachOther) {
  const std::string bytes = EncodeHello(hello_);
  ASSERT_EQ(bytes.size(), kHelloBytes);
  EXPECT_EQ(bytes.find("secret"), std::string::npos);
  const Hello decoded = DecodeHello(bytes).value();
  EXPECT_EQ(decoded.purpose, Purpose::kGradients);
  EXPECT_EQ(decoded.initiator, NameDigest("a/0"));
  EXPECT_EQ(CheckHello(decoded, acceptor_), Outcome::kAdmitted);
  const std::string reply = EncodeAdmission(decoded, "secret");
  ASSERT_EQ(reply.size(), kReplyBytes);
  EXPECT_OK(CheckReply(DecodeReply(reply).value(), hello_, "secret"));
}

TEST_F(Handshake, EveryBitOfAHelloCounts) {
  for (size_t bit = 0; bit < kHelloBytes * 8; ++bit) {
    std::string bytes = EncodeHello(hello_);
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
    const std::optional<Hello> hello = DecodeHello(bytes);
    if (!hello) continue;
    ConnectionKey open = acceptor_;
    open.epoch = hello->epoch;
    EXPECT_NE(CheckHello(*hello, open), Outcome::kAdmitted) << "bit " << bit;
  }
}

TEST_F(Handshake, EveryBitOfAReplyCounts) {
  for (size_t bit = 0; bit < kReplyBytes * 8; ++bit) {
    std::string bytes = EncodeAdmission(hello_, "secret");
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
    const std::optional<Reply> reply = DecodeReply(bytes);
    EXPECT_FALSE(reply && CheckReply(*reply, hello_, "secret").ok()) << "bit " << bit;
  }
}

TEST_F(Handshake, TheAcceptorMustProveTheSecretAfresh) {
  const Hello earlier = MakeHello(initiator_, "b/0", std::string(kNonceBytes, 'e'));
  for (const Reply& reply : {DecodeReply(EncodeAdmission(hello_, "guess")).value(),
                             DecodeReply(EncodeAdmission(earlier, "secret")).value(),
                             DecodeReply(EncodeRefusal(Outcome::kAdmitted)).value(),
                             Reply{Outcome::kAdmitted, hello_.proof}}) {
    EXPECT_THAT(CheckReply(reply, hello_, "secret"),
                Fails(absl::StatusCode::kUnavailable, "could not prove"));
  }
}

TEST_F(Handshake, MessagesOfAnotherLengthAreNotDecoded) {
  const std::string hello = EncodeHello(hello_) + "x";
  const std::string reply = EncodeAdmission(hello_, "secret") + "x";
  for (size_t size = 0; size <= hello.size(); ++size) {
    EXPECT_EQ(DecodeHello(hello.substr(0, size)).has_value(), size == kHelloBytes);
    EXPECT_EQ(DecodeReply(reply.substr(0, size)).has_value(), size == kReplyBytes);
  }
}

TEST_F(Handshake, TheFirstBytesRevealAnotherProtocol) {
  EXPECT_EQ(ClassifyHelloPrefix(""), HelloPrefix::kPlausible);
  EXPECT_EQ(ClassifyHelloPrefix("LS"), HelloPrefix::kPlausible);
  EXPECT_EQ(ClassifyHelloPrefix(EncodeHello(hello_)), HelloPrefix::kPlausible);
  EXPECT_EQ(ClassifyHelloPrefix("G"), HelloPrefix::kStray);
  EXPECT_EQ(ClassifyHelloPrefix("LSHI\x02"), HelloPrefix::kOtherVersion);
}

}  // namespace
}  // namespace lightship::net
