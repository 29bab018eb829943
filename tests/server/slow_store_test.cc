// An API server that is slow or overloaded, as a managed one is now and then.
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/net/openssl.h"
#include "server/lighthouse/server.h"
#include "tests/support/api_server.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tcp_proxy.h"
#include "tests/support/wait.h"

namespace lightship::server {
namespace {

using std::chrono::seconds;
using test::Require;

// Answers every request with 429, and with a Retry-After if `pause_seconds` is set.
class OverloadedServer {
 public:
  OverloadedServer() {
    SSL_CTX_use_certificate_file(context_.get(), tls_.cert().c_str(), SSL_FILETYPE_PEM);
    SSL_CTX_use_PrivateKey_file(context_.get(), tls_.key().c_str(), SSL_FILETYPE_PEM);
    test::WriteFile(account_ / "ca.crt", test::ReadFile(tls_.cert()));
    test::WriteFile(account_ / "token", "token");
    port_.Listen();
    thread_ = std::thread([this] {
      while (true) {
        const net::Descriptor caller(accept4(port_.socket().get(), nullptr, nullptr, SOCK_CLOEXEC));
        if (!caller.valid()) return;
        Answer(caller);
      }
    });
  }

  ~OverloadedServer() {
    shutdown(port_.socket().get(), SHUT_RDWR);
    thread_.join();
  }

  std::string uri() const {
    return absl::StrCat("kubernetes:space?server=", port_.address(), "&account=", account_.path());
  }

  std::atomic<int> pause_seconds = 0;
  std::atomic<int> requests = 0;

 private:
  void Answer(const net::Descriptor& caller) {
    const net::openssl::Owned<SSL> ssl(SSL_new(context_.get()));
    SSL_set_fd(ssl.get(), caller.get());
    std::array<char, 4096> request{};
    if (SSL_accept(ssl.get()) != 1 || SSL_read(ssl.get(), request.data(), request.size()) <= 0)
      return;
    ++requests;
    std::string answer =
        "HTTP/1.1 429 Too Many Requests\r\nContent-Length: 0\r\nConnection: close\r\n";
    if (pause_seconds > 0) absl::StrAppend(&answer, "Retry-After: ", pause_seconds.load(), "\r\n");
    answer += "\r\n";
    SSL_write(ssl.get(), answer.data(), static_cast<int>(answer.size()));
  }

  test::SelfSigned tls_;
  test::TempDir account_;
  net::openssl::Owned<SSL_CTX> context_{SSL_CTX_new(TLS_server_method())};
  test::ReservedPort port_;
  std::thread thread_;
};

TEST(SlowStoreTest, ARequestWaitsForAShortRetryAfter) {
  OverloadedServer server;
  const auto store = Require(OpenStore(server.uri(), test::kPatience));
  server.pause_seconds = 1;
  const Time start = Clock::now();
  for (const char* key : {"leader", "job"}) {
    EXPECT_THAT(store->Read(key), test::Fails(absl::StatusCode::kUnavailable, "429"));
  }
  EXPECT_GE(Clock::now() - start, seconds(1));
}

TEST(SlowStoreTest, NothingIsSentDuringALongRetryAfterButTheLeaseIsNotHeldUpByAJob) {
  OverloadedServer server;
  const auto store = Require(OpenStore(server.uri(), test::kPatience));
  server.pause_seconds = 60;
  server.requests = 0;
  for (const char* key : {"job", "leader"}) {
    EXPECT_THAT(store->Read(key), test::Fails(absl::StatusCode::kUnavailable, "429"));
    EXPECT_THAT(store->Read(key), test::Fails(absl::StatusCode::kUnavailable, "Retry-After"));
  }
  EXPECT_EQ(server.requests, 2);
}

TEST(SlowStoreTest, ARenewalThatTakesSecondsDoesNotMoveTheLeader) {
  if (!test::ApiServer::Needed()) return;
  test::ApiServer& api = test::ApiServer::Shared();
  const test::TempDir account;
  api.MountAccount(account.path(), api.NewNamespace(), "");
  const auto start = [&](const std::string& address) {
    const auto uri = absl::StrCat("kubernetes:?server=", address, "&account=", account.path());
    return Require(LighthouseServer::Start({.store = Require(OpenStore(uri))}));
  };
  test::TcpProxy link(api.port());
  const auto leader = start(link.address());
  test::Await("a leader", [&] { return leader->leading(); });
  const auto standby = start(api.address());

  link.StallAfter(test::TcpProxy::Direction::kToTarget, 0);
  test::Await("a request to be held up", [&] { return link.stalled(); });
  std::this_thread::sleep_for(seconds(3));
  EXPECT_FALSE(standby->leading());
  link.Restore();
  EXPECT_TRUE(leader->leading());
}

}  // namespace
}  // namespace lightship::server
