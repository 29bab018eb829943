// Tokens and TLS: whoever is refused learns why, and jobs that are running do not notice.

#include "server/lighthouse/access.h"

#include "lib/net/tls_probe.h"
#include "server/sidecar/server.h"
#include "tests/operations/authority.h"
#include "tests/support/job.h"
#include "tests/support/lighthouses.h"
#include "tests/support/log_capture.h"
#include "tests/support/status_matchers.h"
#include "tests/support/team.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using enum absl::StatusCode;
using ::testing::IsEmpty;

constexpr const char* kKey = "0123456789abcdef0123456789abcdef";
constexpr const char* kOtherKey = "fedcba9876543210fedcba9876543210";

std::string TokenFor(const std::string& job, const std::string& key = kKey) {
  return server::AccessPolicy{.token_keys = {key}}.TokenFor(job);
}

absl::Status Connect(const std::string& address, Options options) {
  options.drain_on_sigterm = false;
  return Manager::Connect(Patient(address, options)).status();
}

// Runs `intrude` while a job trains.
void BesideAJob(const std::string& address, Options options, const std::function<void()>& intrude) {
  options.min_replicas = 2;
  Job job(Job::kThreads, Patient(address, options));
  job.Start({"a", "b"});
  job.AwaitCommit({"a", "b"});
  intrude();
  job.Finish({"a", "b"});
  EXPECT_THAT(job.events(Event::Kind::kAborted), IsEmpty());
}

class AccessControl : public ::testing::Test {
 protected:
  std::string File(const std::string& name, const std::string& text) {
    WriteFile(directory_ / name, text);
    return directory_ / name;
  }

  TempDir directory_;
  Authority authority_;
};

TEST_F(AccessControl, OnlyAJobsOwnTokenOpensItDirectlyOrThroughASidecar) {
  const LogCapture log;
  const LocalLighthouse lighthouse({.token_key_file = File("key", kKey)});
  const auto sidecar = Require(server::SidecarServer::Start({.lighthouse = lighthouse.address()}));
  const std::string saved_on_windows = File("token", "\xef\xbb\xbf " + TokenFor("ours") + "\r\n");
  BesideAJob(sidecar->address(), {.job = "ours", .token_file = saved_on_windows}, [&] {
    for (const std::string& address : {lighthouse.address(), sidecar->address()}) {
      // The intruder uses a member's name, so it would displace that member if it were admitted.
      const auto with = [&](const std::string& token) {
        return Connect(address, {.job = "ours", .replica = "a", .min_replicas = 2, .token = token});
      };
      EXPECT_THAT(with(""), Fails(kUnauthenticated, "asks for a token"));
      EXPECT_THAT(with("guess"), Fails(kUnauthenticated, "not made with this lighthouse's key"));
      EXPECT_THAT(with(TokenFor("ours", kOtherKey)), Fails(kUnauthenticated, "not made with"));
      EXPECT_THAT(with(TokenFor("theirs")), Fails(kPermissionDenied, "is for job \"theirs\""));
    }
  });
  log.AwaitLine("a rank was refused");
  EXPECT_THAT(log.Lines("lsj1."), IsEmpty());
  EXPECT_THAT(log.Lines(kKey), IsEmpty());
}

TEST_F(AccessControl, TokensOfAnOlderKeyWorkWhileItIsInTheFile) {
  const LocalLighthouse lighthouse(
      {.token_key_file = File("keys", std::string(kOtherKey) + "\r\n\r\n" + kKey + "\n")});
  EXPECT_OK(Connect(lighthouse.address(), {.token = TokenFor("default", kKey)}));
  EXPECT_OK(Connect(lighthouse.address(), {.token = TokenFor("default", kOtherKey)}));
  EXPECT_THAT(server::AccessPolicy::ReadTokenKeys(File("short", "secret")),
              Fails(kInvalidArgument, "at least 16 characters"));
  EXPECT_THAT(server::AccessPolicy::ReadTokenKeys(directory_ / "none"),
              Fails(kInvalidArgument, "No such file"));
}

TEST_F(AccessControl, NothingIsOpenToTheNetworkByAccident) {
  EXPECT_THAT(server::LighthouseServer::Start({.listen = {"0.0.0.0:0"}}),
              Fails(kFailedPrecondition, "--insecure"));
  v1::Hello through_an_open_sidecar;
  through_an_open_sidecar.set_exposed(true);
  EXPECT_THAT(server::AccessPolicy().CheckRank(through_an_open_sidecar),
              Fails(kPermissionDenied, "--token-key-file"));
  EXPECT_OK(server::AccessPolicy{.insecure = true}.CheckRank(through_an_open_sidecar));
}

TEST_F(AccessControl, MutualTlsCoversBothHopsAndEachMistakeIsNamed) {
  net::TlsFiles servers = authority_.Issue();
  servers.ca = authority_.ca();
  const LocalLighthouse lighthouse({.tls = servers});
  const auto sidecar = Require(server::SidecarServer::Start(
      {.lighthouse = lighthouse.address(), .tls = servers, .lighthouse_ca = authority_.ca()}));
  const auto with = [](const std::string& ca, const net::TlsFiles& own) {
    return Options{.tls_ca = ca, .tls_cert = own.cert, .tls_key = own.key};
  };
  const std::string ca = authority_.ca();
  const net::TlsFiles good = authority_.Issue("DNS:trainer");
  Authority stranger;
  BesideAJob(sidecar->address(), with(ca, good), [&] {
    for (const std::string& address : {lighthouse.address(), sidecar->address()}) {
      EXPECT_THAT(Connect(address, {}), Fails(kUnauthenticated, "this side used plain text"));
      EXPECT_THAT(Connect(address, with(ca, {})),
                  Fails(kUnauthenticated, "asks for a client certificate"));
      EXPECT_THAT(Connect(address, with(ca, stranger.Issue())),
                  Fails(kUnauthenticated, "refuses this side's certificate"));
      EXPECT_THAT(Connect(address, with(stranger.ca(), good)),
                  Fails(kUnauthenticated, "its certificate is refused"));
    }
    const std::string& address = lighthouse.address();
    const net::TlsFiles expired = authority_.Issue("DNS:x", std::chrono::seconds(-60));
    EXPECT_THAT(Connect(address, with(ca, expired)), Fails(kInvalidArgument, "has expired"));
    // So far the client itself refused its expired certificate. A client whose clock is behind
    // would not, so check that the servers do.
    for (const std::string& server : {address, sidecar->address()}) {
      EXPECT_THAT(net::FindTlsFault(Require(net::ParseAddress(server)),
                                    {ReadFile(ca), ReadFile(expired.cert), ReadFile(expired.key)},
                                    "127.0.0.1"),
                  Fails(kUnauthenticated, "must be current"));
    }
    EXPECT_THAT(Connect(address, with(ca, {.cert = good.cert, .key = servers.key})),
                Fails(kInvalidArgument, "is not the key of"));
  });
}

TEST_F(AccessControl, AServersCertificateMustBeForItsName) {
  const LocalLighthouse misnamed({.tls = authority_.Issue("DNS:elsewhere")});
  EXPECT_THAT(Connect(misnamed.address(), {.tls_ca = authority_.ca()}),
              Fails(kUnauthenticated, "mismatch"));

  const LocalLighthouse plain;
  EXPECT_THAT(Connect(plain.address(), {.tls_ca = authority_.ca()}),
              Fails(kUnauthenticated, "does not use TLS"));
}

TEST_F(AccessControl, AServersCertificateExpiresAndIsRenewedWhileAJobRuns) {
  const LogCapture log;
  const net::TlsFiles files = authority_.Issue("IP:127.0.0.1", std::chrono::seconds(6));
  const LocalLighthouse lighthouse({.tls = files});
  const auto connect = [&] {
    return Connect(lighthouse.address(), {.job = "newcomer", .tls_ca = authority_.ca()});
  };
  BesideAJob(lighthouse.address(), {.tls_ca = authority_.ca()}, [&] {
    Await("the certificate to expire", [&] { return !net::LoadTls(files).ok(); });
    EXPECT_THAT(connect(), Fails(kUnauthenticated, "certificate has expired"));
    EXPECT_THAT(server::LighthouseServer::Start({.tls = files}),
                Fails(kInvalidArgument, "has expired"));

    const net::TlsFiles second = authority_.Issue();
    WriteFile(files.cert, ReadFile(second.cert));
    WriteFile(files.key, ReadFile(second.key));
    Await("the renewed certificate", [&] { return connect().ok(); });

    WriteFile(files.cert, ReadFile(authority_.Issue().cert));
    Await("half a renewal to be noticed", [&] {
      Require(connect());
      return !log.Lines("is not the key of").empty();
    });
    EXPECT_OK(connect());
  });
}

}  // namespace
}  // namespace lightship::test
