// Listening, starting, stopping, and living with the store.
#include <atomic>
#include <filesystem>

#include "lib/net/address.h"
#include "lib/protocol/common/formats.h"
#include "tests/server/server_fixture.h"
#include "tests/support/log_capture.h"
#include "tests/support/loopback.h"
#include "tests/support/temp_dir.h"

namespace lightship::server {
namespace {

using absl::StatusCode;
using test::Fails;
using test::Hello;
using test::RawClient;
using test::Require;
using testing::HasSubstr;
using testing::IsEmpty;

v1::LighthouseMessage Greet(const std::string& address, const std::string& job = "job") {
  RawClient client(address);
  client.Send({Hello(1, job)});
  return client.Next().message();
}

// A store whose writes can be made to hang.
class StallingStore final : public Store {
 public:
  void Stall(bool stalled) {
    stalled_ = stalled;
    stalled_.notify_all();
  }
  int waiting() const { return waiting_; }

  absl::StatusOr<std::string> CompareAndSwap(const std::string& key, const std::string& version,
                                             const std::string& value) override {
    ++waiting_;
    stalled_.wait(true);
    --waiting_;
    return inner_->CompareAndSwap(key, version, value);
  }
  absl::StatusOr<Versioned> Read(const std::string& key) override { return inner_->Read(key); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& prefix) override {
    return inner_->List(prefix);
  }
  absl::Status Delete(const std::string& key, const std::string& version) override {
    return inner_->Delete(key, version);
  }
  std::string Describe(const std::string& key) const override { return "stalling:" + key; }

 private:
  const std::shared_ptr<Store> inner_ = Require(OpenStore("memory:"));
  std::atomic<bool> stalled_ = false;
  std::atomic<int> waiting_ = 0;
};

class LifecycleTest : public ServerFixture {
 protected:
  void TearDown() override { server_.reset(); }

  void UseFiles() { options_.store = Require(OpenStore("file:" + directory_.path())); }

  std::shared_ptr<StallingStore> UseStallingStore() {
    auto store = std::make_shared<StallingStore>();
    options_.store = store;
    options_.lease = std::chrono::milliseconds(200);
    return store;
  }

  const test::TempDir directory_;
};

TEST_F(LifecycleTest, APortInUseIsRefusedAndItsOwnerKeepsIt) {
  Start();
  EXPECT_THAT(LighthouseServer::Start({.listen = {address()}}),
              Fails(StatusCode::kAlreadyExists, address() + ": it is already in use"));
  EXPECT_TRUE(Greet(address()).has_welcome());
}

TEST_F(LifecycleTest, BadAddressesAreRefused) {
  EXPECT_THAT(LighthouseServer::Start({.listen = {}}),
              Fails(StatusCode::kInvalidArgument, "no address"));
  EXPECT_THAT(LighthouseServer::Start({.listen = {"127.0.0.1:99999"}}),
              Fails(StatusCode::kInvalidArgument, "port"));
  EXPECT_THAT(LighthouseServer::Start({.advertise = "0.0.0.0:1"}),
              Fails(StatusCode::kInvalidArgument, "cannot advertise"));
}

TEST_F(LifecycleTest, LoopbackMeansThatAddressAlone) {
  const test::ReservedPort port;
  const std::string other = "127.0.0.2:" + std::to_string(port.port());
  options_.listen = {" HTTP://LocalHost:" + std::to_string(port.port()) + "/\n"};
  Start();
  EXPECT_TRUE(Greet(port.address()).has_welcome());
  // This address would be in use if the first server had bound every interface.
  EXPECT_OK(LighthouseServer::Start({.listen = {other}}));
}

TEST_F(LifecycleTest, ServesOnIpv6) {
  auto server = LighthouseServer::Start({.listen = {"[::1]:0"}});
  if (absl::IsNotFound(server.status())) GTEST_SKIP() << server.status();
  ASSERT_OK(server);
  EXPECT_THAT((*server)->address(), testing::StartsWith("[::1]:"));
  EXPECT_TRUE(Greet((*server)->address()).has_welcome());
}

TEST_F(LifecycleTest, ServesOnAUnixSocketBesideTcp) {
  const std::string path = directory_ / "socket";
  options_.listen = {"127.0.0.1:0, unix:" + path};
  Start();
  EXPECT_THAT(LighthouseServer::Start({.listen = {"unix:" + path}}),
              Fails(StatusCode::kAlreadyExists, "in use"));
  EXPECT_TRUE(Greet("unix:" + path, "a").has_welcome());
  EXPECT_TRUE(Greet(address(), "b").has_welcome());
  server_.reset();
  EXPECT_FALSE(std::filesystem::exists(path));

  test::WriteFile(path, "mine");
  EXPECT_THAT(LighthouseServer::Start({.listen = {"unix:" + path}}),
              Fails(StatusCode::kAlreadyExists, "in use"));
  EXPECT_EQ(test::ReadFile(path), "mine");
}

TEST_F(LifecycleTest, StoppingLosesNoRankAndARestartKnowsTheJob) {
  const test::ReservedPort port;
  options_.listen = {port.address()};
  options_.lease = std::chrono::hours(1);
  UseFiles();
  Start();
  RawClient client(address());
  client.FormJob("job", 2);
  const std::string key = protocol::JobKey({.job = "job"});
  const std::string version = Require(options_.store->Read(key)).version;

  server_.reset();
  EXPECT_THAT(client.Finish(), Fails(StatusCode::kUnavailable, ""));
  EXPECT_THAT(Heard(Kind::kLost), IsEmpty());
  EXPECT_EQ(Require(options_.store->Read(key)).version, version);

  Start();
  RawClient next(address());
  next.Send({Hello(3, "job", 2)});
  EXPECT_EQ(next.Next().message().welcome().term(), 2);
  ASSERT_EQ(server_->Status().size(), 1);
  EXPECT_EQ(server_->Status()[0].epoch, 1);
}

TEST_F(LifecycleTest, AStandbyPointsToTheLeaderAndTakesOverWhenItStops) {
  UseFiles();
  options_.lease = std::chrono::hours(1);
  options_.advertise = "localhost";
  Start();
  const auto standby = Require(LighthouseServer::Start({.store = options_.store}));
  EXPECT_FALSE(standby->leading());
  const uint16_t port = Require(net::ParseAddress(address())).port;
  EXPECT_EQ(Greet(standby->address()).redirect().address(), "localhost:" + std::to_string(port));
  server_.reset();
  test::Await("the standby to lead", [&] { return standby->leading(); });
}

TEST_F(LifecycleTest, ADamagedLeaderRecordIsRefusedAndLeftUntouched) {
  UseFiles();
  Start();
  server_.reset();
  const std::string file = options_.store->Describe(protocol::kLeaderKey);
  const std::string whole = test::ReadFile(file);
  for (const std::string& damaged :
       {std::string(), whole.substr(0, whole.size() - 1), whole + "x"}) {
    test::WriteFile(file, damaged);
    EXPECT_THAT(LighthouseServer::Start(options_), Fails(StatusCode::kDataLoss, "move " + file));
    EXPECT_EQ(test::ReadFile(file), damaged);
  }
  std::filesystem::remove(file);
  Start();
  EXPECT_TRUE(server_->leading());
}

TEST_F(LifecycleTest, ADamagedJobRecordStopsThatJobAlone) {
  UseFiles();
  const std::string key = protocol::JobKey({.job = "job"});
  const std::string version = Require(options_.store->CompareAndSwap(key, "", "not a record"));
  const test::LogCapture log;
  Start();
  EXPECT_THAT(Greet(address()).dismissal().text(), HasSubstr("damaged"));
  EXPECT_THAT(log.AwaitLine("damaged"), HasSubstr(options_.store->Describe(key)));
  EXPECT_TRUE(Greet(address(), "other").has_welcome());
  EXPECT_EQ(Require(options_.store->Read(key)).version, version);
}

TEST_F(LifecycleTest, AStoreThatHangsHoldsUpNeitherCommitsNorStopping) {
  const auto store = UseStallingStore();
  Start();
  RawClient client(address());
  client.FormJob("job", 1);
  store->Stall(true);
  test::Await("a write to hang", [&] { return store->waiting() > 0; });
  for (uint64_t commits = 1; commits <= 20; ++commits) {
    EXPECT_EQ(client.CommitRound().message().verdict().commits(), commits);
  }
  server_.reset();
  store->Stall(false);
  options_.store.reset();
  test::Await("the thread that was left behind", [&] { return store.use_count() == 1; });
}

TEST_F(LifecycleTest, AStoreCallTimesOutAndTheLighthouseRecovers) {
  const auto store = UseStallingStore();
  options_.store_timeout = std::chrono::milliseconds(100);
  const test::LogCapture log;
  store->Stall(true);
  Start();
  log.AwaitLine("has not answered for stalling:leader in 100 ms");
  EXPECT_FALSE(server_->leading());
  store->Stall(false);
  test::Await("the lighthouse to lead", [&] { return server_->leading(); });
}

}  // namespace
}  // namespace lightship::server
