#include <csignal>
#include <future>

#include "absl/strings/str_cat.h"
#include "tests/server/store_suite.h"
#include "tests/support/etcd.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tcp_proxy.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::kPatience;
using test::Require;
using testing::ElementsAre;

bool NeedEtcd() { return test::NeedPrograms({"etcd"}); }

class EtcdBackend final : public Backend {
 public:
  std::shared_ptr<Store> Open() override { return Require(OpenStore(etcd_.uri(), kPatience)); }

 private:
  test::Etcd etcd_;
};

INSTANTIATE_TEST_SUITE_P(Etcd, StoreTest,
                         testing::Values(StoreKind{"Etcd", Make<EtcdBackend>, NeedEtcd}), NameOf);

class EtcdStoreTest : public testing::Test {
 protected:
  void SetUp() override { NeedEtcd(); }
};

TEST_F(EtcdStoreTest, AVersionFromBeforeAWipeMatchesNothing) {
  test::Etcd etcd;
  const auto store = Require(OpenStore(etcd.uri(), kPatience));
  const std::string before = Require(store->CompareAndSwap("a", "", "x"));
  etcd.Wipe();
  test::Await("a new connection", [&] { return store->Read("a").ok(); });
  // After the wipe, the same write gets the same etcd revision, but must get another version.
  EXPECT_NE(Require(store->CompareAndSwap("a", "", "x")), before);
  EXPECT_THAT(store->CompareAndSwap("a", before, "y"), Fails(StatusCode::kAborted, ""));
}

TEST_F(EtcdStoreTest, PrefixesKeepStoresApart) {
  const test::Etcd etcd;
  const auto outer = Require(OpenStore(etcd.uri() + "?prefix=/a", kPatience));
  const auto inner =
      Require(OpenStore(" ETCD: http://" + etcd.address() + "/ ? Prefix = /a/b/\n", kPatience));
  ASSERT_OK(outer->CompareAndSwap("one", "", "x"));
  ASSERT_OK(inner->CompareAndSwap("two", "", "x"));
  EXPECT_THAT(Require(outer->List("")), ElementsAre("one"));
  EXPECT_THAT(Require(inner->List("")), ElementsAre("two"));
  EXPECT_EQ(inner->Describe("two"), "etcd key /a/b/two");
}

TEST_F(EtcdStoreTest, OutlivesAnyOneServer) {
  for (const int fault : {SIGKILL, SIGSTOP}) {
    test::Etcd etcd(/*nodes=*/3);
    const auto store = Require(OpenStore(etcd.uri()));
    test::Await("a write",
                [&] { return !absl::IsUnavailable(store->CompareAndSwap("a", "", "x").status()); });
    etcd.process(0).Signal(fault);
    test::Await("a write to another server", [&] {
      const auto found = store->Read("a");
      return found.ok() && found->value.starts_with("x") &&
             store->CompareAndSwap("a", found->version, "xx").ok();
    });
  }
}

TEST_F(EtcdStoreTest, OneCallGetsPastServersThatAreDown) {
  const test::Etcd etcd;
  const test::ReservedPort down;
  const auto store =
      Require(OpenStore(absl::StrCat("etcd:", down.address(), ",", etcd.address()), kPatience));
  EXPECT_OK(store->CompareAndSwap("a", "", "x"));
}

TEST_F(EtcdStoreTest, AWriteThatLandedUnheardIsNotCalledAborted) {
  const test::Etcd etcd;
  test::TcpProxy proxy(etcd.port());
  const auto direct = Require(OpenStore(etcd.uri(), kPatience));
  const auto store =
      Require(OpenStore(absl::StrCat("etcd:", proxy.address(), ",", etcd.address()), kPatience));
  ASSERT_OK(store->Read("a"));
  proxy.StallAfter(test::TcpProxy::Direction::kFromTarget, 0);
  auto write = std::async([&] { return store->CompareAndSwap("a", "", "x"); });
  test::Await("the write to land", [&] { return Require(direct->Read("a")).value == "x"; });
  proxy.Reset();
  EXPECT_THAT(write.get(), Fails(StatusCode::kUnavailable, proxy.address()));
}

TEST_F(EtcdStoreTest, NamesEtcdsLimitOnSize) {
  const test::Etcd etcd;
  const auto store = Require(OpenStore(etcd.uri(), kPatience));
  EXPECT_GT(store->max_record_bytes(), 1'570'000);
  EXPECT_OK(store->CompareAndSwap("most", "", std::string(store->max_record_bytes(), 'x')));
  EXPECT_GT(Require(OpenStore(etcd.uri() + "?max_request_bytes=8000000"))->max_record_bytes(),
            7'990'000);
  // etcd has one size limit for requests, and a higher one for gRPC messages.
  for (const size_t size : {1'700'000, 3'000'000}) {
    EXPECT_THAT(store->CompareAndSwap("a", "", std::string(size, 'x')),
                Fails(StatusCode::kInvalidArgument, "--max-request-bytes"));
  }
}

TEST_F(EtcdStoreTest, UsesTlsAndAClientCertificate) {
  const test::SelfSigned tls;
  const test::SelfSigned stranger;
  const test::Etcd etcd(/*nodes=*/1, &tls);
  const auto read = [&](const std::string& location) {
    return Require(OpenStore("etcd:" + location))->Read("a");
  };
  const std::string secure = "https://" + etcd.address();
  const std::string identity = absl::StrCat("&cert=", tls.cert(), "&key=", tls.key());
  EXPECT_OK(read(absl::StrCat(secure, "?ca=", tls.cert(), identity)));
  const auto refused = Fails(StatusCode::kUnavailable, "ca, cert and key");
  EXPECT_THAT(read(etcd.address()), refused);
  EXPECT_THAT(read(absl::StrCat(secure, "?ca=", tls.cert())), refused);
  EXPECT_THAT(read(absl::StrCat(secure, "?ca=", stranger.cert(), identity)), refused);
}

TEST(EtcdClientTest, GivesUpOnSilentServers) {
  test::ReservedPort silent;
  silent.Listen();
  const auto store =
      Require(OpenStore(absl::StrCat("etcd:", silent.address(), ",", silent.address()),
                        std::chrono::milliseconds(100)));
  EXPECT_THAT(store->Read("a"), Fails(StatusCode::kUnavailable, silent.address()));
  EXPECT_THAT(store->CompareAndSwap("a", "", "x"), Fails(StatusCode::kUnavailable, "Deadline"));
}

TEST(EtcdClientTest, RefusesBadSettings) {
  const test::ReservedPort down;
  const test::TempDir directory;
  test::WriteFile(directory / "der", "binary");
  const std::string uri = "etcd:" + down.address();
  const auto invalid = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(OpenStore("etcd:"), invalid("needs etcd's members"));
  EXPECT_THAT(OpenStore(uri + "?cacert=x"), invalid("it has ca, cert, key, max_request_bytes"));
  EXPECT_THAT(OpenStore(uri + "?max_request_bytes=8MB"), invalid("must be a number"));
  EXPECT_THAT(OpenStore(uri + "?ca="), invalid("ca is empty"));
  EXPECT_THAT(OpenStore(uri + "?cert=x"), invalid("both cert= and key="));
  EXPECT_THAT(OpenStore(uri + "?ca=" + (directory / "der")), invalid("PEM"));
  EXPECT_THAT(OpenStore(uri + "?ca=" + (directory / "none")),
              Fails(StatusCode::kPermissionDenied, directory / "none"));
}

}  // namespace
}  // namespace lightship::server
