// Options and environment variables, as people type them.

#include <cstdlib>
#include <vector>

#include "tests/client/fixture.h"
#include "tests/support/log_capture.h"
#include "tests/support/loopback.h"
#include "tests/support/temp_dir.h"

namespace lightship::test {
namespace {

using ::testing::SizeIs;

class ScopedEnvironment {
 public:
  explicit ScopedEnvironment(Environment variables) : variables_(std::move(variables)) {
    for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 1);
  }
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment() {
    for (const auto& [name, value] : variables_) unsetenv(name.c_str());
  }

 private:
  Environment variables_;
};

class Settings : public WithLighthouse {
 protected:
  // Sets nothing else, so that the environment decides.
  Options Bare() const { return {.address = lighthouse_.address(), .drain_on_sigterm = false}; }

  std::string port() const {
    return lighthouse_.address().substr(lighthouse_.address().rfind(':') + 1);
  }
};

TEST_F(Settings, AnAddressMayBeTypedInManyWays) {
  const ReservedPort nobody;
  const std::string plain = lighthouse_.address();
  for (const std::string& address :
       {"  " + plain + "\n", "http://" + plain + "/", "GRPC://" + plain, "LocalHost:" + port(),
        nobody.address() + " , " + plain}) {
    Options options = With();
    options.address = address;
    EXPECT_OK(Manager::Connect(options)) << address;
  }
}

TEST(UnixSocket, CarriesAJob) {
  const TempDir dir;
  const LocalLighthouse lighthouse({.listen = {"unix:" + dir / "lighthouse"}});
  Team(2, Patient("unix:" + dir / "lighthouse")).Run([](Manager& manager, int) {
    Begin(manager);
    EXPECT_OK(manager.process_group().Barrier().Wait());
    Commit(manager);
  });
}

TEST_F(Settings, TheEnvironmentIsReadWithStraySpacesAndInAnyCase) {
  // The rank that reads the environment is admitted only if its shared settings equal this one's.
  const auto reference = Connect({.job = "My Job",
                                  .run_id = "7",
                                  .ranks_per_replica = 1,
                                  .min_replicas = 2,
                                  .max_replicas = 4,
                                  .global_batches = 6,
                                  .heartbeat_timeout = absl::Seconds(90),
                                  .straggler_timeout = absl::Minutes(10),
                                  .restart_grace = absl::Milliseconds(1500),
                                  .max_retries = 3,
                                  .audit_every = 0,
                                  .retry_timeout = absl::Minutes(90),
                                  .balance = Balance::kSpeed});
  const ScopedEnvironment environment({{"LIGHTSHIP_ADDRESS", " http://" + lighthouse_.address()},
                                       {"LIGHTSHIP_JOB", " My Job\n"},
                                       {"LIGHTSHIP_RUN_ID", "7\r\n"},
                                       {"LIGHTSHIP_REPLICA", " node-3 "},
                                       {"LIGHTSHIP_MIN_REPLICAS", " 2\n"},
                                       {"LIGHTSHIP_MAX_REPLICAS", "+4"},
                                       {"LIGHTSHIP_GLOBAL_BATCHES", "6 "},
                                       {"LIGHTSHIP_BATCHES_PER_REPLICA", ""},
                                       {"LIGHTSHIP_HEAL", " Overlapped"},
                                       {"LIGHTSHIP_ADVERTISE", " 127.0.0.1 "},
                                       {"LIGHTSHIP_HEARTBEAT_TIMEOUT", "90"},
                                       {"LIGHTSHIP_STRAGGLER_TIMEOUT", "10 min"},
                                       {"LIGHTSHIP_RESTART_GRACE", "1500MS"},
                                       {"LIGHTSHIP_LIGHTHOUSE_TIMEOUT", "45s"},
                                       {"LIGHTSHIP_MAX_RETRIES", "3"},
                                       {"LIGHTSHIP_RETRY_TIMEOUT", "1h30m"},
                                       {"LIGHTSHIP_BALANCE", " Speed\n"},
                                       {"LIGHTSHIP_AUDIT_EVERY", "0"},
                                       {"LIGHTSHIP_DRAIN_ON_SIGTERM", "No"}});
  ASSERT_OK_AND_ASSIGN(const auto manager, Manager::Connect());
  EXPECT_EQ(manager->replica(), "node-3");
  EXPECT_THAT(lighthouse_.status().replicas, SizeIs(2));
}

TEST_F(Settings, AMisspeltVariableGetsOneWarningWithTheNearestName) {
  const LogCapture log;
  const Environment nearest = {{"LIGHTSHIP_MIN_REPLICA", "LIGHTSHIP_MIN_REPLICAS"},
                               {"LIGHTSHIP_HEARTBEAT", "LIGHTSHIP_HEARTBEAT_TIMEOUT"},
                               {"LIGHTSHIP_ADRESS", "LIGHTSHIP_ADDRESS"},
                               {"LIGHTSHIP_PORT", "LIGHTSHIP_DATA_PORT"},
                               {"LIGHTSHIP_TOKNE", "LIGHTSHIP_TOKEN"},
                               {"lightship_job", "LIGHTSHIP_JOB"}};
  for (const auto& [typed, meant] : nearest) {
    const ScopedEnvironment environment(Environment{{typed, "a secret"}});
    Connect();
    Connect();
    EXPECT_THAT(log.Lines(typed + " is unknown"), ElementsAre(testing::EndsWith(meant)));
  }
  EXPECT_THAT(log.Lines("a secret"), IsEmpty());
}

TEST_F(Settings, VariablesOfKubernetesServicesAndOfOurScriptsGetNoWarning) {
  const LogCapture log;
  const Environment variables = {{"LIGHTSHIP_SERVICE_HOST", "10.0.0.1"},
                                 {"LIGHTSHIP_SERVICE_PORT_GRPC", "29510"},
                                 {"LIGHTSHIP_SIDECAR_PORT", "tcp://10.0.0.1:29511"},
                                 {"LIGHTSHIP_PORT_29510_TCP_ADDR", "10.0.0.1"},
                                 {"LIGHTSHIP_PYTHON_ENV", "/env"},
                                 {"LIGHTSHIP_TEST_BINARY", "/bin/lightship"},
                                 {"LIGHTSHIP_LOG_LEVEL", "info"}};
  const ScopedEnvironment environment(variables);
  Connect();
  for (const auto& [name, value] : variables) EXPECT_THAT(log.Lines(name + " is"), IsEmpty());
}

TEST_F(Settings, AnExplicitOptionBeatsTheEnvironment) {
  const ScopedEnvironment environment({{"LIGHTSHIP_REPLICA", "from-environment"},
                                       {"LIGHTSHIP_MIN_REPLICAS", "not even a number"},
                                       {"LIGHTSHIP_GLOBAL_BATCHES", "5"}});
  const auto manager =
      Connect({.replica = "explicit", .min_replicas = 1, .batches_per_replica = 2});
  EXPECT_EQ(manager->replica(), "explicit");
  Begin(*manager);
  EXPECT_THAT(manager->batches(), SizeIs(2));
}

TEST_F(Settings, RanksComeFromALaunchersVariablesUnlessOursAreSet) {
  const ScopedEnvironment launcher({{"RANK", "2"}, {"WORLD_SIZE", "4"}});
  EXPECT_THAT(Manager::Connect(With()), Fails(StatusCode::kInvalidArgument, "replica"));
  const auto theirs = Connect({.job = "theirs", .replica = "a"});
  EXPECT_EQ(theirs->rank(), 2);
  EXPECT_EQ(theirs->ranks_per_replica(), 4);

  const ScopedEnvironment own({{"LIGHTSHIP_RANK", "1"}, {"LIGHTSHIP_RANKS_PER_REPLICA", "2"}});
  const auto ours = Connect({.job = "ours", .replica = "a"});
  EXPECT_EQ(ours->rank(), 1);
  EXPECT_EQ(ours->ranks_per_replica(), 2);
}

TEST_F(Settings, GeneratedReplicaNamesDiffer) {
  const auto first = Connect();
  EXPECT_NE(first->replica(), Connect()->replica());
}

TEST_F(Settings, NamesAreOnlyText) {
  const std::string name = "../ö %s {0} <b>\"$(true)\"";
  const auto manager = Connect({.job = name, .run_id = name, .replica = name});
  RunSteps(*manager, 1);
  EXPECT_EQ(lighthouse_.status().id, (protocol::JobId{name, name}));
  EXPECT_EQ(lighthouse_.role(name), LocalLighthouse::Role::kContributing);
}

TEST_F(Settings, ABadVariableIsNamedWithItsValue) {
  for (const auto& [name, value] : Environment{{"LIGHTSHIP_MIN_REPLICAS", "two"},
                                               {"LIGHTSHIP_MAX_REPLICAS", "99999999999"},
                                               {"LIGHTSHIP_MAX_RETRIES", "1.5"},
                                               {"LIGHTSHIP_HEAL", "eager"},
                                               {"LIGHTSHIP_BALANCE", "fair"},
                                               {"LIGHTSHIP_RETRY_TIMEOUT", "for ever"},
                                               {"LIGHTSHIP_HEARTBEAT_TIMEOUT", "2 fortnights"},
                                               {"LIGHTSHIP_RESTART_GRACE", "-1s"},
                                               {"WORLD_SIZE", "many"}}) {
    const ScopedEnvironment environment(Environment{{name, value}});
    EXPECT_THAT(Manager::Connect(Bare()), AllOf(Fails(StatusCode::kInvalidArgument, name),
                                                Fails(StatusCode::kInvalidArgument, value)));
  }
}

TEST_F(Settings, ABadOptionIsNamed) {
  const std::vector<std::pair<const char*, Options>> cases = {
      {"job", {.job = std::string(101, 'x')}},
      {"run_id", {.run_id = "\xff"}},
      {"replica", {.ranks_per_replica = 2}},
      {"rank", {.rank = -1}},
      {"rank", {.replica = "a", .rank = 2, .ranks_per_replica = 2}},
      {"ranks_per_replica", {.ranks_per_replica = 0}},
      {"min_replicas", {.min_replicas = 0}},
      {"min_replicas is -3", {.min_replicas = -3}},
      {"max_replicas", {.min_replicas = 3, .max_replicas = 2}},
      {"batches_per_replica", {.batches_per_replica = 0}},
      {"global_batches", {.batches_per_replica = 1, .global_batches = 4}},
      {"global_batches", {.global_batches = -1}},
      {"advertise", {.advertise = "not a host"}},
      {"advertise", {.advertise = "0.0.0.0"}},
      {"advertise", {.advertise = "127.0.0.0/33"}},
      {"node name", {.node = " "}},
      {"data_port", {.data_port = 65536}},
      {"heartbeat_timeout", {.heartbeat_timeout = absl::Milliseconds(1)}},
      {"straggler_timeout", {.straggler_timeout = absl::ZeroDuration()}},
      {"restart_grace", {.restart_grace = absl::Seconds(-1)}},
      {"lighthouse_timeout", {.lighthouse_timeout = absl::Seconds(-1)}},
      {"max_retries", {.max_retries = 0}},
      {"audit_every", {.audit_every = -1}},
      {"retry_timeout", {.retry_timeout = absl::Seconds(-1)}},
      {"balance is speed, which divides global_batches", {.balance = Balance::kSpeed}},
  };
  for (const auto& [name, options] : cases) {
    EXPECT_THAT(Manager::Connect(With(options)), Fails(StatusCode::kInvalidArgument, name));
  }
}

TEST_F(Settings, AMalformedAddressIsRefusedAtOnce) {
  for (const char* address :
       {"127.0.0.1:port", "127.0.0.1:70000", "[::1", "unix:", "ftp://127.0.0.1:1"}) {
    EXPECT_THAT(Manager::Connect(Patient(address)), Fails(StatusCode::kInvalidArgument, "address"))
        << address;
  }
}

TEST_F(Settings, OneThatDiffersFromTheJobsIsRefusedWithBothValuesAndTheJobGoesOn) {
  const auto manager = Connect();
  RunSteps(*manager, 1);
  const int64_t epoch = manager->epoch();
  const std::vector<std::pair<const char*, Options>> cases = {
      {"ranks_per_replica is 2 here and 1", {.replica = "b", .ranks_per_replica = 2}},
      {"min_replicas is 2 here and 1", {.min_replicas = 2}},
      {"max_replicas is 3 here and unset", {.max_replicas = 3}},
      {"batches_per_replica is 2 here and 1", {.batches_per_replica = 2}},
      {"global_batches is 8 here and unset", {.global_batches = 8}},
      {"heartbeat_timeout is 5 s here and 2 min", {.heartbeat_timeout = absl::Seconds(5)}},
      {"straggler_timeout is 5 s here and 5 min", {.straggler_timeout = absl::Seconds(5)}},
      {"restart_grace is 5 s here and 5 min", {.restart_grace = absl::Seconds(5)}},
      {"max_retries is 2 here and 10", {.max_retries = 2}},
      {"max_retries is set here and unset", {.max_retries = 10}},
      {"retry_timeout is 5 s here and 10 min", {.retry_timeout = absl::Seconds(5)}},
      {"balance is speed here and even", {.global_batches = 8, .balance = Balance::kSpeed}},
      {"audit_every is 0 here and 100", {.audit_every = 0}},
      {"min_replicas is 2 here and 1", {.replica = manager->replica(), .min_replicas = 2}},
  };
  for (const auto& [text, options] : cases) {
    EXPECT_THAT(Manager::Connect(With(options)), Fails(StatusCode::kFailedPrecondition, text));
  }
  RunSteps(*manager, 2);
  EXPECT_EQ(manager->epoch(), epoch);
}

}  // namespace
}  // namespace lightship::test
