#include "tests/nccl/ranks.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/lighthouses.h"
#include "tests/support/team.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

// NCCL refuses two ranks on one GPU unless they seem to be on different hosts. They then talk over
// sockets, which are kept to loopback.
Environment SharingOneGpu(const std::string& host) {
  return {{"NCCL_HOSTID", host},     {"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_NET", "Socket"},
          {"NCCL_IB_DISABLE", "1"},  {"NCCL_P2P_DISABLE", "1"},    {"NCCL_SHM_DISABLE", "1"},
          {"NCCL_NVLS_ENABLE", "0"}, {"NCCL_RAS_ENABLE", "0"},     {"NCCL_MAX_CTAS", "2"},
          {"NCCL_DEBUG", "WARN"}};
}

void PlayRank(const RankSetup& setup, int index, const std::function<void(Rank&)>& body) {
  const int ranks = setup.options.ranks_per_replica.value_or(1);
  Options options = Patient(std::getenv("TEST_LIGHTHOUSE"), setup.options);
  options.min_replicas = options.min_replicas.value_or(setup.replicas);
  options.replica = std::string(1, static_cast<char>('a' + index / ranks));
  options.rank = index % ranks;
  options.ranks_per_replica = ranks;
  Rank rank(index / ranks, options, std::getenv("TEST_FOLDER"));
  body(rank);
}

}  // namespace

Manager& Rank::manager() {
  if (manager_ == nullptr) manager_ = Require(Manager::Connect(options));
  return *manager_;
}

void Rank::Begin() {
  if (!Require(manager().StartStep())) throw std::runtime_error("the job has ended");
}

void Rank::Assemble(int replicas) {
  for (Begin(); manager().num_participants() < replicas; Begin()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    Commit();
  }
}

void Rank::Assemble(int replicas, GradientSync& sync) {
  for (int whole = 0; whole < 3;) {
    Begin();
    const bool all = manager().num_participants() == replicas;
    if (!all) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    whole = Require(sync.Commit()) && all ? whole + 1 : 0;
  }
}

bool Rank::Commit() { return Require(manager().ShouldCommit()); }

void Rank::Announce(const std::string& text) const { std::ofstream(folder_ + "/" + text) << "\n"; }

void Rank::AwaitAnnouncement(const std::string& text) const {
  Await(text, [&] { return std::filesystem::exists(folder_ + "/" + text); });
}

void Rank::Meet(const std::string& place, int replicas) const {
  Announce(absl::StrCat(place, " ", replica, " ", options.rank.value_or(0)));
  for (int other = 0; other < replicas; ++other) {
    for (int rank = 0; rank < options.ranks_per_replica; ++rank) {
      AwaitAnnouncement(absl::StrCat(place, " ", other, " ", rank));
    }
  }
}

void RunRanks(const RankSetup& setup, const std::function<void(Rank&)>& body) {
  if (const char* index = std::getenv("TEST_RANK")) return PlayRank(setup, std::stoi(index), body);
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const int ranks = setup.options.ranks_per_replica.value_or(1);
  const LocalLighthouse lighthouse;
  const TempDir folder;
  std::vector<std::unique_ptr<ChildProcess>> children;
  for (int index = 0; index < setup.replicas * ranks; ++index) {
    Environment environment = setup.environment;
    environment.merge(SharingOneGpu(absl::StrCat("rank", index)));
    environment["TEST_RANK"] = std::to_string(index);
    environment["TEST_LIGHTHOUSE"] = lighthouse.address();
    environment["TEST_FOLDER"] = folder.path();
    children.push_back(std::make_unique<ChildProcess>(ChildProcess::Spec{
        .command = {std::filesystem::read_symlink("/proc/self/exe"),
                    absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name())},
        .environment = environment,
        .label = absl::StrCat("replica ", index / ranks, ", rank ", index % ranks)}));
  }
  // Ranks are collected in the order in which they end, since the others would wait for one that
  // has failed.
  const Time deadline = Clock::now() + std::chrono::seconds(100);
  for (std::vector<bool> ended(children.size()); std::ranges::count(ended, false) > 0;) {
    ASSERT_LT(Clock::now(), deadline) << "some ranks have not ended";
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    for (int index = 0; index < std::ssize(children); ++index) {
      if (ended[index] || children[index]->running()) continue;
      ended[index] = true;
      const auto found = setup.endings.find(index / ranks);
      const auto [code, line] = found == setup.endings.end()
                                    ? std::pair(0, std::string("PASSED  ] 1 test"))
                                    : found->second;
      ASSERT_EQ(children[index]->Wait(), code) << "process " << index;
      ASSERT_NE(children[index]->output().find(line), std::string::npos) << line;
    }
  }
}

void OnEveryRoute::Run(RankSetup setup, const std::function<void(Rank&)>& body) const {
  setup.options.backend = by_nccl() ? Backend::kNccl : Backend::kGloo;
  const bool alone = setup.replicas * setup.options.ranks_per_replica.value_or(1) == 1;
  RunRanks(setup, [&](Rank& rank) {
    body(rank);
    rank.Meet("the end", setup.replicas - static_cast<int>(setup.endings.size()));
    rank.manager().Close();
    EXPECT_EQ(ReadControl("collectives") > 0, by_nccl() && !alone && !OnRealGpu());
    EXPECT_EQ(ReadControl("open_communicators"), 0);
    if (!on_gpu()) {
      EXPECT_EQ(ReadControl("allocations"), 0);
    }
  });
}

std::string NameOfRoute(const testing::TestParamInfo<Route>& route) {
  return route.param == Route::kHost ? "Host" : route.param == Route::kStaged ? "Staged" : "Nccl";
}

}  // namespace lightship::test
