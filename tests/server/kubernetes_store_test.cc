#include <future>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "lib/protocol/common/formats.h"
#include "tests/server/puppet_job.h"
#include "tests/server/store_suite.h"
#include "tests/support/api_server.h"
#include "tests/support/status_matchers.h"
#include "tests/support/tcp_proxy.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::ApiServer;
using test::Fails;
using test::Require;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// A store in a namespace of its own, opened with the administrator's token.
struct KubernetesBackend final : Backend {
  KubernetesBackend() { server.MountAccount(account.path(), space, ""); }

  std::string Uri(const std::string& address) const {
    return absl::StrCat("kubernetes:?server=", address, "&account=", account.path());
  }

  std::shared_ptr<Store> Open() override {
    return Require(OpenStore(Uri(server.address()), test::kPatience));
  }

  ApiServer& server = ApiServer::Shared();
  std::string space = server.NewNamespace();
  test::TempDir account;
};

INSTANTIATE_TEST_SUITE_P(Kubernetes, StoreTest,
                         testing::Values(StoreKind{"Kubernetes", Make<KubernetesBackend>,
                                                   ApiServer::Needed}),
                         NameOf);

class KubernetesStoreTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!ApiServer::Needed()) return;
    cluster_ = std::make_unique<KubernetesBackend>();
    store_ = cluster_->Open();
  }

  std::string Kubectl(std::vector<std::string> arguments) {
    arguments.push_back("--namespace=" + cluster_->space);
    return cluster_->server.Kubectl(arguments);
  }

  std::string uri() const { return cluster_->Uri(cluster_->server.address()); }

  std::unique_ptr<KubernetesBackend> cluster_;
  std::shared_ptr<Store> store_;
};

// The ranks arrive in a random order, which is the worst for the record's size.
TEST_F(KubernetesStoreTest, HoldsTheRecordOf131072RanksThroughAFailoverAndALoss) {
  for (const uint32_t replicas : {128, 4096}) {
    SetUp();
    test::PuppetJob job(*store_, replicas, 131'072 / replicas);
    EXPECT_EQ(job.plan().holders(), replicas);
    job.FailOver();
    job.Vote(0);
    EXPECT_EQ(job.verdict().commits(), 1);
    job.KillLastReplica();
    job.Join();
    EXPECT_EQ(Require(protocol::DecodeJobRecord(job.stored())).plan().holders(), replicas - 1);
    RecordProperty(absl::StrCat("bytes_", replicas), absl::StrCat(job.stored().size()));
  }
}

TEST_F(KubernetesStoreTest, TheLeaseTellsKubectlWhoLeads) {
  const auto lease = [&](const std::string& fields) {
    return Kubectl({"get", "lease", "lightship.leader", "-o=jsonpath=" + fields});
  };
  v1::LeaderRecord leader;
  leader.set_term(3);
  leader.set_seat("pod-1 0.0.0.0:29510");
  leader.set_address("192.0.2.1:29510");
  leader.set_lease_ms(1500);
  const absl::Time before = absl::Now() - absl::Seconds(1);
  const std::string version =
      Require(store_->CompareAndSwap("leader", "", protocol::Encode(leader)));
  EXPECT_EQ(lease("{.spec.holderIdentity} {.spec.leaseDurationSeconds} {.spec.leaseTransitions}"),
            "pod-1_192.0.2.1:29510 2 2");
  absl::Time renewed;
  ASSERT_TRUE(absl::ParseTime(absl::RFC3339_full, lease("{.spec.renewTime}"), &renewed, nullptr));
  EXPECT_GT(renewed, before);

  leader.clear_lease_ms();
  ASSERT_OK(store_->CompareAndSwap("leader", version, protocol::Encode(leader)));
  EXPECT_EQ(lease("{.spec.holderIdentity}"), "");
}

TEST_F(KubernetesStoreTest, AResourceVersionThatComesBackMatchesNothing) {
  for (const char* key : {"a", "leader"}) {
    const std::string old = Require(store_->CompareAndSwap(key, "", "x"));
    ASSERT_OK(store_->Delete(key, old));
    const std::string now = Require(store_->CompareAndSwap(key, "", "x"));
    // The version that a writer from before a wipe would hold, if the resourceVersion had reached
    // the same number again.
    const std::string held = old.substr(0, old.find(':')) + now.substr(now.find(':'));
    EXPECT_THAT(store_->CompareAndSwap(key, held, "y"), Fails(StatusCode::kAborted, ""));
    EXPECT_THAT(store_->Delete(key, held), Fails(StatusCode::kAborted, ""));
  }
}

TEST_F(KubernetesStoreTest, LeavesOtherObjectsAlone) {
  Kubectl({"create", "configmap", "lightship.foreign", "--from-literal=a=b"});
  const auto other = Require(OpenStore(uri() + "&prefix=Lightship-2", test::kPatience));
  ASSERT_OK(other->CompareAndSwap("one", "", "x"));
  ASSERT_OK(store_->CompareAndSwap("two", "", "x"));
  EXPECT_THAT(Require(other->List("")), ElementsAre("one"));
  EXPECT_THAT(Require(store_->List("")), ElementsAre("two"));
  EXPECT_THAT(store_->Read("foreign"),
              Fails(StatusCode::kDataLoss, "ConfigMap " + cluster_->space + "/lightship.foreign"));
}

TEST_F(KubernetesStoreTest, NamesTheLimitOnSize) {
  const std::string most(store_->max_record_bytes(), 'x');
  EXPECT_OK(store_->CompareAndSwap("a", "", most));
  EXPECT_THAT(store_->CompareAndSwap("b", "", most + "x"),
              Fails(StatusCode::kInvalidArgument, "the limit for a ConfigMap is 1048576"));
}

TEST_F(KubernetesStoreTest, AMissingNamespaceIsNoConflict) {
  const auto store = Require(OpenStore("kubernetes:nowhere" + uri().substr(uri().find('?'))));
  EXPECT_THAT(store->CompareAndSwap("a", "", "x"),
              Fails(StatusCode::kUnavailable, "namespaces \"nowhere\" not found"));
}

TEST_F(KubernetesStoreTest, ExplainsAMissingRole) {
  Kubectl({"create", "serviceaccount", "bare"});
  cluster_->server.MountAccount(cluster_->account.path(), cluster_->space, "bare");
  EXPECT_THAT(store_->CompareAndSwap("a", "", "x"),
              Fails(StatusCode::kPermissionDenied, "cannot create resource \"configmaps\""));
  EXPECT_THAT(OpenStore(uri(), test::kPatience), Fails(StatusCode::kPermissionDenied, "rbac.yaml"));
}

TEST_F(KubernetesStoreTest, FollowsTheTokenAndNeverQuotesIt) {
  const std::string file = cluster_->account / "token";
  const std::string valid = test::ReadFile(file);
  for (const char* wrong : {"expired-secret", "secret\r\nsplit: in two"}) {
    test::WriteFile(file, wrong);
    const absl::Status refused = store_->Read("a").status();
    EXPECT_THAT(refused, Fails(StatusCode::kPermissionDenied, "token"));
    EXPECT_THAT(refused.ToString(), Not(HasSubstr("secret")));
  }
  test::WriteFile(file, valid + "\n");
  EXPECT_OK(store_->Read("a"));
}

TEST_F(KubernetesStoreTest, TrustsOnlyTheClustersAuthority) {
  const test::SelfSigned stranger;
  test::WriteFile(cluster_->account / "ca.crt", test::ReadFile(stranger.cert()));
  EXPECT_THAT(cluster_->Open()->Read("a"), Fails(StatusCode::kUnavailable, "certificate"));
}

TEST_F(KubernetesStoreTest, AWriteThatLandedUnheardIsNotCalledAborted) {
  test::TcpProxy proxy(cluster_->server.port());
  const auto store = Require(OpenStore(cluster_->Uri(proxy.address()), test::kPatience));
  proxy.StallAfter(test::TcpProxy::Direction::kFromTarget, 0);
  auto write = std::async([&] { return store->CompareAndSwap("a", "", "x"); });
  test::Await("the write to land", [&] { return Require(store_->Read("a")).value == "x"; });
  proxy.Reset();
  proxy.Restore();
  EXPECT_THAT(write.get(), Fails(StatusCode::kUnavailable, ""));
}

TEST_F(KubernetesStoreTest, GivesUpOnASilentServer) {
  test::ReservedPort silent;
  silent.Listen();
  const auto store =
      Require(OpenStore(cluster_->Uri(silent.address()), std::chrono::milliseconds(100)));
  EXPECT_THAT(store->Read("a"), Fails(StatusCode::kUnavailable, silent.address()));
}

TEST_F(KubernetesStoreTest, RefusesBadSettings) {
  const test::TempDir empty;
  EXPECT_THAT(OpenStore("kubernetes:?account=" + empty.path()),
              Fails(StatusCode::kFailedPrecondition, "this is no pod"));
  EXPECT_THAT(OpenStore(uri() + "&account=" + empty.path()),
              Fails(StatusCode::kPermissionDenied, empty / "namespace"));
  EXPECT_THAT(OpenStore(uri() + "&prefix=a/b"),
              Fails(StatusCode::kInvalidArgument, "is not a prefix"));
}

}  // namespace
}  // namespace lightship::server
