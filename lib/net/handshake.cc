#include "lib/net/handshake.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "lib/net/wire.h"

namespace lightship::net {
namespace {

constexpr absl::string_view kHelloMagic = "LSHI";
constexpr absl::string_view kReplyMagic = "LSRE";
constexpr absl::string_view kTlsKeyLabel = "LSTK";
constexpr uint8_t kVersion = 1;
constexpr size_t kDigestBytes = 16;
constexpr size_t kProofBytes = 32;

// Returns all zeros if OpenSSL fails, as it does once the process has begun to exit.
std::string Hmac(absl::string_view key, absl::string_view message) {
  std::string mac(kProofBytes, '\0');
  HMAC(EVP_sha256(), key.empty() ? "" : key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(message.data()), message.size(),
       reinterpret_cast<unsigned char*>(mac.data()), nullptr);
  return mac;
}

bool Proves(const std::string& offered, const std::string& expected) {
  return expected != std::string(kProofBytes, '\0') && offered.size() == kProofBytes &&
         CRYPTO_memcmp(offered.data(), expected.data(), kProofBytes) == 0;
}

template <typename Kind>
std::string Preamble(absl::string_view magic, Kind kind) {
  std::string bytes(magic);
  AppendNumber(bytes, kVersion);
  AppendNumber(bytes, static_cast<uint8_t>(kind));
  return bytes;
}

std::string Claims(const Hello& hello) {
  std::string bytes = Preamble(kHelloMagic, hello.purpose);
  AppendNumber(bytes, hello.epoch);
  absl::StrAppend(&bytes, hello.job, hello.initiator, hello.acceptor, hello.nonce);
  return bytes;
}

// An end that encrypts and one that does not cannot admit each other.
std::string InitiatorProof(const Hello& hello, const ConnectionKey& key) {
  return Hmac(key.secret, Claims(hello) + (key.encrypt ? "encrypt" : ""));
}

// This proof covers a different magic number from the initiator's, so neither can stand in for the
// other.
std::string AcceptorProof(const Hello& hello, absl::string_view secret) {
  return Hmac(secret, Preamble(kReplyMagic, Outcome::kAdmitted) + EncodeHello(hello));
}

absl::string_view Explain(Outcome outcome) {
  switch (outcome) {
    case Outcome::kAdmitted:
      return "it could not prove that it knows the quorum's secret";
    case Outcome::kTryAgain:
      return "it is busy";
    case Outcome::kOtherVersion:
      return "it speaks another version of the protocol; run one Lightship release on all ranks";
    case Outcome::kOtherJob:
      return "a rank of another job is listening there; check the peer's advertise setting";
    case Outcome::kOtherRank:
      return "another rank is listening there; check the peer's advertise setting";
    case Outcome::kPastEpoch:
      return "it has moved on to a later epoch";
    case Outcome::kWrongSecret:
      return "it has another secret for this epoch";
    case Outcome::kReplayed:
      return "it has seen this handshake before";
    case Outcome::kTooManyConnections:
      break;
  }
  return "it has had too many calls in this epoch";
}

}  // namespace

std::string NameDigest(absl::string_view name) {
  return Hmac("lightship name", name).substr(0, kDigestBytes);
}

// A rank's name ends in a slash and digits, so no rank has the name of another's flow.
std::string InitiatorDigest(absl::string_view name, int flow) {
  return flow == 0 ? NameDigest(name) : NameDigest(absl::StrCat(name, "#", flow));
}

Hello MakeHello(const ConnectionKey& key, absl::string_view acceptor, std::string nonce) {
  Hello hello = {.purpose = key.purpose,
                 .epoch = key.epoch,
                 .job = NameDigest(key.job),
                 .initiator = InitiatorDigest(key.self, key.flow),
                 .acceptor = NameDigest(acceptor),
                 .nonce = std::move(nonce)};
  hello.proof = InitiatorProof(hello, key);
  return hello;
}

std::string EncodeHello(const Hello& hello) { return Claims(hello) + hello.proof; }

std::optional<Hello> DecodeHello(absl::string_view bytes) {
  WireReader in(bytes);
  if (in.Bytes(kHelloMagic.size()) != kHelloMagic || in.Number<uint8_t>() != kVersion) return {};
  Hello hello = {.purpose = static_cast<Purpose>(in.Number<uint8_t>()),
                 .epoch = in.Number<uint64_t>(),
                 .job = std::string(in.Bytes(kDigestBytes)),
                 .initiator = std::string(in.Bytes(kDigestBytes)),
                 .acceptor = std::string(in.Bytes(kDigestBytes)),
                 .nonce = std::string(in.Bytes(kNonceBytes)),
                 .proof = std::string(in.Bytes(kProofBytes))};
  if (!in.finished() || hello.purpose > Purpose::kNcclTest) return {};
  return hello;
}

std::optional<Reply> DecodeReply(absl::string_view bytes) {
  WireReader in(bytes);
  if (in.Bytes(kReplyMagic.size()) != kReplyMagic) return {};
  const auto version = in.Number<uint8_t>();
  Reply reply = {.outcome = static_cast<Outcome>(in.Number<uint8_t>()),
                 .proof = std::string(in.Bytes(kProofBytes))};
  // Every version must refuse the others with a reply of this size.
  if (version != kVersion) reply.outcome = Outcome::kOtherVersion;
  if (!in.finished() || reply.outcome > Outcome::kTooManyConnections) return {};
  return reply;
}

HelloPrefix ClassifyHelloPrefix(absl::string_view bytes) {
  const size_t magic = kHelloMagic.size();
  if (!absl::StartsWith(kHelloMagic, bytes.substr(0, magic))) return HelloPrefix::kStray;
  if (bytes.size() > magic && bytes[magic] != kVersion) return HelloPrefix::kOtherVersion;
  return HelloPrefix::kPlausible;
}

std::optional<Outcome> CheckHello(const Hello& hello, const ConnectionKey& open) {
  if (hello.job != NameDigest(open.job)) return Outcome::kOtherJob;
  if (hello.epoch > open.epoch) return std::nullopt;
  if (hello.acceptor != NameDigest(open.self)) return Outcome::kOtherRank;
  if (hello.epoch < open.epoch) return Outcome::kPastEpoch;
  if (!Proves(hello.proof, InitiatorProof(hello, open))) return Outcome::kWrongSecret;
  return Outcome::kAdmitted;
}

std::string EncodeAdmission(const Hello& hello, absl::string_view secret) {
  return Preamble(kReplyMagic, Outcome::kAdmitted) + AcceptorProof(hello, secret);
}

std::string EncodeRefusal(Outcome outcome) {
  return Preamble(kReplyMagic, outcome) + std::string(kProofBytes, '\0');
}

std::optional<std::string> TlsKey(const Hello& hello, absl::string_view secret) {
  std::string key = Hmac(secret, absl::StrCat(kTlsKeyLabel, EncodeHello(hello)));
  if (key == std::string(kProofBytes, '\0')) return std::nullopt;
  return key;
}

absl::Status CheckReply(const Reply& reply, const Hello& hello, absl::string_view secret) {
  if (reply.outcome == Outcome::kAdmitted && Proves(reply.proof, AcceptorProof(hello, secret))) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(Explain(reply.outcome));
}

}  // namespace lightship::net
