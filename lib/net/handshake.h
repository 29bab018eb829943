#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "lib/net/connection_key.h"

// The handshake that opens a data connection, as pure functions. The initiator, which is the rank
// that connects, sends a hello, and the acceptor sends a reply:
//
//   hello  "LSHI" version:1 purpose:1 epoch:8 job:16 initiator:16 acceptor:16 nonce:16 proof:32
//   reply  "LSRE" version:1 outcome:1 proof:32
//
// Names travel as digests. A proof is an HMAC-SHA256 under the epoch's secret: the initiator's
// covers the rest of its hello, and the acceptor's covers its outcome and the whole hello, so it is
// fresh. The acceptor admits each nonce once, which makes a recorded hello useless. With `encrypt`,
// the initiator's proof says so too, and a TLS handshake follows the reply. Without it, what
// follows is neither encrypted nor signed.
namespace lightship::net {

inline constexpr size_t kNonceBytes = 16;
inline constexpr size_t kHelloBytes = 110;
inline constexpr size_t kReplyBytes = 38;

struct Hello {
  Purpose purpose = Purpose::kLane;
  uint64_t epoch = 0;
  std::string job;
  std::string initiator;
  std::string acceptor;
  std::string nonce;
  std::string proof;
};

enum class Outcome : uint8_t {
  kAdmitted,
  kTryAgain,
  kOtherVersion,
  kOtherJob,
  kOtherRank,
  kPastEpoch,
  kWrongSecret,
  kReplayed,
  kTooManyConnections,
};

struct Reply {
  Outcome outcome = Outcome::kTryAgain;
  std::string proof;
};

// Returns the fixed-size digest that stands for a name in a hello.
std::string NameDigest(absl::string_view name);

// The same for the rank that makes a connection with this ConnectionKey::flow.
std::string InitiatorDigest(absl::string_view name, int flow);

// `nonce` is kNonceBytes of randomness.
Hello MakeHello(const ConnectionKey& key, absl::string_view acceptor, std::string nonce);
std::string EncodeHello(const Hello& hello);

// Both take any bytes, and return nothing unless they are exactly one message. A reply of another
// version reads as kOtherVersion.
std::optional<Hello> DecodeHello(absl::string_view bytes);
std::optional<Reply> DecodeReply(absl::string_view bytes);

// Tells whether the bytes received so far, however few, can be the start of a hello.
enum class HelloPrefix : uint8_t { kPlausible, kOtherVersion, kStray };
HelloPrefix ClassifyHelloPrefix(absl::string_view bytes);

// Decides whether a data port that has opened the key `open` admits `hello`. It does not check for
// replays. Returns nothing if the hello is for a later epoch, whose secret the acceptor cannot know
// yet.
std::optional<Outcome> CheckHello(const Hello& hello, const ConnectionKey& open);

// A refusal carries no proof, since the acceptor may not have the initiator's secret.
std::string EncodeAdmission(const Hello& hello, absl::string_view secret);
std::string EncodeRefusal(Outcome outcome);

// The key for the TLS of the one connection that `hello` opens. It is never sent. Returns nothing
// if OpenSSL fails.
std::optional<std::string> TlsKey(const Hello& hello, absl::string_view secret);

// OK if `reply` admits `hello` and proves the secret. Otherwise Unavailable, with the reason.
absl::Status CheckReply(const Reply& reply, const Hello& hello, absl::string_view secret);

}  // namespace lightship::net
