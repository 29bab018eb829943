// `lightship lighthouse` as a real process.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>

#include "tests/server/raw_client.h"
#include "tests/support/child_process.h"
#include "tests/support/loopback.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::cli {
namespace {

using test::ChildProcess;
using test::RawClient;
using testing::HasSubstr;
using testing::Not;

std::string AwaitAddress(const ChildProcess& lighthouse) {
  const std::string prefix = "listening on ";
  return lighthouse.AwaitLine(prefix).substr(prefix.size());
}

class LighthouseCommandTest : public testing::Test {
 protected:
  ChildProcess Run(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), LIGHTSHIP_BINARY);
    return ChildProcess({.command = arguments, .environment = environment_});
  }

  ChildProcess Serve(const std::string& listen = "127.0.0.1:0") const {
    return Run({"lighthouse", "--http=off", "--listen", listen});
  }

  void ExpectExit(const std::vector<std::string>& arguments, int code, const std::string& text) {
    ChildProcess process = Run(arguments);
    EXPECT_EQ(process.Wait(), code) << text;
    EXPECT_THAT(process.output(), HasSubstr(text));
  }

  const test::TempDir home_;
  const std::string record_ = home_ / ".local/state/lightship/leader.record";
  test::Environment environment_ = {{"HOME", home_.path()}, {"XDG_STATE_HOME", ""}};
};

TEST_F(LighthouseCommandTest, ServesUntilASignalAndThenExitsCleanly) {
  for (const int signal : {SIGTERM, SIGINT}) {
    ChildProcess lighthouse = Serve();
    RawClient client(AwaitAddress(lighthouse));
    client.FormJob("job" + std::to_string(signal), 1);
    EXPECT_EQ(client.CommitRound().message().verdict().commits(), 1);
    lighthouse.Signal(signal);
    EXPECT_EQ(lighthouse.Wait(), 0);
    EXPECT_THAT(client.Finish(), test::Fails(absl::StatusCode::kUnavailable, ""));
    EXPECT_THAT(lighthouse.output(), Not(HasSubstr("warning")));
    // The second takes over from the first without waiting, because the first resigned.
    EXPECT_THAT(lighthouse.output(), Not(HasSubstr("standing by")));
  }
  EXPECT_TRUE(std::filesystem::exists(record_));
}

TEST_F(LighthouseCommandTest, KeepsRecordsWhereXdgSays) {
  environment_["XDG_STATE_HOME"] = home_ / "state";
  AwaitAddress(Serve());
  EXPECT_TRUE(std::filesystem::exists(home_ / "state/lightship/leader.record"));
}

TEST_F(LighthouseCommandTest, AfterAKillTheNextInTheSameSeatLeadsAtOnce) {
  const test::ReservedPort port;
  const std::string listen = port.address() + ",unix:" + home_ / "socket";
  for (uint64_t term = 1; term <= 3; ++term) {
    ChildProcess lighthouse = Serve(listen);
    RawClient client(AwaitAddress(lighthouse));
    client.Send({test::Hello(term)});
    EXPECT_EQ(client.Next().message().welcome().term(), term);
    lighthouse.Signal(SIGKILL);
    lighthouse.Wait();
  }
}

TEST_F(LighthouseCommandTest, ADamagedRecordIsNamedEvenWithTheLogOff) {
  AwaitAddress(Serve());
  const std::string cut = test::ReadFile(record_).substr(0, 60);
  test::WriteFile(record_, cut);
  ExpectExit({"lighthouse", "--http=off", "--listen", "127.0.0.1:0", "--log-level", " OFF"}, 1,
             "move " + record_ + " away");
  EXPECT_EQ(test::ReadFile(record_), cut);
}

TEST_F(LighthouseCommandTest, MisuseIsExplained) {
  test::ReservedPort port;
  port.Listen();
  const std::string taken = "--listen=" + port.address();
  ExpectExit({"lighthouse", taken}, 1, port.address() + ": it is already in use");
  ExpectExit({"lighthouse", taken, "--store", "redis:x"}, 1, "use file:DIRECTORY");
  ExpectExit({"lighthouse", taken, "--log-level", "loud"}, 1, "is not a log level");
  ExpectExit({"lighthouse", taken, "--keep-finished", "ever"}, 1, "--keep-finished: \"ever\"");
  ExpectExit({"lighthouse", taken, "--lease", "1ms"}, 1, "--lease: \"1ms\" is out of range");
  ExpectExit({"lighthouse", taken, "--stop-grace", "soon"}, 1, "--stop-grace: \"soon\"");
  ExpectExit({"lighthouse", taken, "--bogus"}, 2, "--bogus");
  ExpectExit({}, 2, "lighthouse");
  ExpectExit({"--version"}, 0, "lightship ");
}

TEST_F(LighthouseCommandTest, OutlivesRunningOutOfDescriptors) {
  constexpr rlim_t kLimit = 100;
  const test::ReservedPort port;
  const ChildProcess lighthouse = Serve(port.address());
  RawClient early(AwaitAddress(lighthouse));
  early.Send({test::Hello(9, "early")});
  early.Await(v1::LighthouseMessage::kWelcome);
  const rlimit limit = {kLimit, kLimit};
  ASSERT_EQ(prlimit(lighthouse.pid(), RLIMIT_NOFILE, &limit, nullptr), 0);

  std::vector<net::Descriptor> crowd;
  while (crowd.size() < kLimit) crowd.push_back(test::ConnectToLoopback(port.port()));
  lighthouse.AwaitLine("too many open files");
  early.FormJob("needs the store", 1);
  crowd.clear();

  test::Await("a new connection to be served", [&] {
    RawClient late(port.address());
    late.Send({test::Hangup(1)});
    return absl::IsFailedPrecondition(late.Finish());
  });
}

}  // namespace
}  // namespace lightship::cli
