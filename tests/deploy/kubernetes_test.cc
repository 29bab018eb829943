// deploy/kubernetes on a real API server, with its pods' commands as processes.
#include <gmock/gmock.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tests/deploy/cluster_fixture.h"
#include "tests/deploy/handover.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kTokenKey =
    "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
constexpr int kLighthousePort = 29510;

// The names in a folder of deploy/kubernetes.
std::set<std::string> Folders(const std::string& parent) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(kManifests + parent)) {
    names.insert(entry.path().filename().string());
  }
  return names;
}

struct Sample {
  const char* folder;
  const char* workload;
};

constexpr std::array kSamplesThatSpanPods = {Sample{"multi-node", "job/sharded"},
                                             Sample{"jobset", "jobset/sharded"},
                                             Sample{"leaderworkerset", "leaderworkerset/sharded"}};

class KubernetesTest : public ClusterTest {
 protected:
  // `folder` is in deploy/kubernetes, unless it is absolute. Warnings are errors here, because the
  // API server only warns of a template that breaks the pod security profile.
  void Apply(const std::string& folder) const {
    Kubectl({"apply", "--kustomize", std::filesystem::path(kManifests) / folder,
             "--validate=strict", "--warnings-as-errors"});
  }

  // Deletes the old Job first, since a Job's template cannot be changed.
  void ApplySample(const std::string& folder) const {
    Kubectl({"delete", "job", "--all", "--namespace=training"});
    Apply(folder);
  }

  void PutSecret(const std::string& space, const std::string& name, const Json& files) const {
    Put("Secret", space, name, {{"stringData", files}});
  }

  // Follows docs/kubernetes.md, and leaves no record from an earlier test.
  void Install(const std::string& folder, const std::string& sample,
               const std::string& job = "fashion-mnist") const {
    Apply(folder);
    ApplySample(sample);
    Kubectl({"delete", "leases,configmaps", "--namespace=lightship", "--selector=lightship-store"});
    PutSecret("lightship", "lightship-tokens",
              {{"token-key", kTokenKey}, {"operator-token", std::string(64, 'f')}});
    WriteFile(files_ / "key", kTokenKey);
    const std::string token = RunProgram(
        {.command = {LIGHTSHIP_BINARY, "token", "--job", job, "--token-key-file", files_ / "key"}});
    PutSecret("training", job + "-token", {{"token", token}});
  }

  Pod& Lighthouse() { return node_->Prepare("lightship", "deployment/lighthouse"); }

  std::string Holder() const {
    return Kubectl({"get", "lease", "lightship.leader", "--namespace=lightship",
                    "--output=jsonpath={.spec.holderIdentity}"});
  }

  void TrainThroughHandovers();
};

TEST_F(KubernetesTest, EveryInstallationAppliesAndItsPodsAreRestricted) {
  std::vector<std::string> installations = {
      "base",
      Combine("base", {"tls", "cert-manager", "monitoring", "monitoring-tls", "host-network"})};
  for (const std::string& name : Folders("overlays")) installations.push_back("overlays/" + name);
  for (const std::string& folder : installations) {
    Apply(folder);
    ExpectRestricted("lightship", "deployment/lighthouse");
    ExpectRestricted("lightship", "daemonset/sidecar");
  }
}

TEST_F(KubernetesTest, EverySampleAppliesAndItsPodsAreRestricted) {
  Apply("samples/namespace");
  // A real cluster's controller would create this.
  Put("ServiceAccount", "training", "default", Json::object());
  std::vector<Sample> samples = {{"job", "job/fashion-mnist"},
                                 {"job-tls", "job/fashion-mnist"},
                                 {"pytorch", "job/transformer"}};
  samples.insert(samples.end(), kSamplesThatSpanPods.begin(), kSamplesThatSpanPods.end());
  std::set<std::string> checked = {"namespace"};
  for (const auto& [folder, workload] : samples) {
    const std::string sample = absl::StrCat("samples/", folder);
    ApplySample(sample);
    ExpectRestricted("training", workload);
    if (absl::StartsWith(workload, "job/")) ApplySample(Combine(sample, {"replace-lost-pods"}));
    checked.insert(folder);
  }
  EXPECT_EQ(checked, Folders("samples"));

  Json child = Json::parse(Kubectl({"get", "jobset/sharded", "--namespace=training",
                                    "--output=jsonpath={.spec.replicatedJobs[0].template}"}));
  child.update({{"apiVersion", "batch/v1"}, {"kind", "Job"}});
  child["metadata"] = {{"namespace", "training"}, {"name", "child"}};
  EXPECT_EQ(Submit(child, {"create", "--dry-run=server", "--validate=strict"}).Wait(), 0);
}

TEST_F(KubernetesTest, AReleasedInstallationUpgradesInPlace) {
  const std::string released =
      "--filename=" LIGHTSHIP_SOURCE_FOLDER "/tests/deploy/released-0.1.0.yaml";
  Kubectl({"delete", "deployments,daemonsets,services,poddisruptionbudgets,rolebindings", "--all",
           "--namespace=lightship"});
  Kubectl({"apply", released});
  Apply("overlays/tls");

  // An object that had been renamed would stay behind, beside its successor.
  const auto names = [&](const std::string& source) -> Names {
    return absl::StrSplit(Kubectl({"get", source, "--output=name"}), '\n');
  };
  EXPECT_THAT(names(absl::StrCat("--kustomize=", kManifests, "overlays/tls")),
              testing::IsSupersetOf(names(released)));
}

TEST_F(KubernetesTest, TheAccountsCanDoNoMoreThanTheyNeed) {
  Apply("base");
  const auto can = [&](const char* account, const char* verb, const char* what, const char* space) {
    const std::string user = absl::StrCat("--as=system:serviceaccount:lightship:", account);
    ChildProcess ask(server_->KubectlSpec({"auth", "can-i", user, verb, what, "-n", space}));
    ask.Wait();
    return ask.output();
  };
  // Removing finished jobs needs these permissions. The training tests exercise the others.
  EXPECT_EQ(can("lighthouse", "list", "configmaps", "lightship"), "yes");
  EXPECT_EQ(can("lighthouse", "delete", "configmaps", "lightship"), "yes");
  EXPECT_EQ(can("lighthouse", "get", "secrets", "lightship"), "no");
  EXPECT_EQ(can("lighthouse", "update", "leases/other", "lightship"), "no");
  EXPECT_EQ(can("lighthouse", "get", "configmaps", "default"), "no");
  EXPECT_EQ(can("sidecar", "get", "configmaps", "lightship"), "no");
}

void KubernetesTest::TrainThroughHandovers() {
  Pod& first = Lighthouse();
  Pod& second = Lighthouse();
  Pod& third = Lighthouse();
  Pod& sidecar = node_->Prepare("lightship", "daemonset/sidecar");
  first.Start();
  first.process->AwaitLine("leading");
  second.Start();
  sidecar.Start();
  for (const Pod* pod : {&first, &second, &sidecar}) EXPECT_TRUE(pod->Passes("livenessProbe"));
  EXPECT_THAT(Holder(), EndsWith(first.address(kLighthousePort)));

  // Use the sample's address and variables, but with the test trainer, whose history can be
  // checked.
  const Names members = {"0", "1", "2"};
  Job job(Job::kProcesses, {.min_replicas = 3, .heartbeat_timeout = absl::FromChrono(kPatience)});
  const Pod& trainer = node_->Prepare("training", "job/fashion-mnist");
  job.environment = trainer.spec.environment;
  for (absl::string_view word : trainer.spec.command) {
    if (absl::ConsumePrefix(&word, "--address=")) {
      job.environment["LIGHTSHIP_ADDRESS"] = std::string(word);
    }
  }
  job.Start(members);

  ExpectHandover(job, members, *first.process, SIGKILL, /*lease=*/std::chrono::seconds(10));
  EXPECT_THAT(Holder(), EndsWith(second.address(kLighthousePort)));
  third.Start();
  ExpectHandover(job, members, *second.process, SIGTERM, /*lease=*/std::chrono::seconds(10));

  // With no sidecar, trainers go on to the second address.
  sidecar.process->Signal(SIGTERM);
  EXPECT_EQ(sidecar.process->Wait(), 0);
  job.Finish(members);
  for (const Pod* pod : {&first, &second, &third}) {
    EXPECT_THAT(pod->process->output(), Not(HasSubstr(ReadFile(pod->root / "account/token"))));
  }
}

TEST_F(KubernetesTest, TrainingOutlivesItsLeaders) {
  Install("base", "samples/job");
  TrainThroughHandovers();
}

TEST_F(KubernetesTest, TrainingOutlivesItsLeadersOverTls) {
  Install("overlays/tls", "samples/job-tls");
  const SelfSigned tls;
  const Json files = {{"tls.crt", ReadFile(tls.cert())},
                      {"tls.key", ReadFile(tls.key())},
                      {"ca.crt", ReadFile(tls.cert())}};
  PutSecret("lightship", "lighthouse-tls", files);
  PutSecret("lightship", "sidecar-tls", files);
  PutSecret("training", "lightship-ca", {{"ca.crt", files["ca.crt"]}});
  TrainThroughHandovers();
}

TEST_F(KubernetesTest, TheSamplesReplicaDrainsWithTheCodeThatItsJobIgnores) {
  if (!std::filesystem::exists(LIGHTSHIP_BIN_FOLDER "/fashion_mnist")) {
    GTEST_SKIP() << "the examples have not been built";
  }
  Install("base", "samples/job");
  Pod& lighthouse = Lighthouse();
  lighthouse.Start();
  node_->Prepare("lightship", "daemonset/sidecar").Start();
  Pod& stays = node_->Prepare("training", "job/fashion-mnist", 0);
  Pod& leaves = node_->Prepare("training", "job/fashion-mnist", 1);
  for (Pod* pod : {&stays, &leaves}) pod->spec.command.back() = "--steps=1000000";
  stays.Start();
  leaves.Start();
  lighthouse.process->AwaitLine("healed");

  leaves.process->Signal(SIGTERM);
  EXPECT_EQ(absl::StrCat(leaves.process->Wait()),
            Kubectl({"get", "job/fashion-mnist", "--namespace=training",
                     "--output=jsonpath={.spec.podFailurePolicy.rules[0].onExitCodes.values[0]}"}));
  const size_t said = lighthouse.process->output().size();
  leaves.Start();
  Await("the replica to be healed again",
        [&] { return lighthouse.process->output().find("healed", said) != std::string::npos; });
  EXPECT_TRUE(stays.process->running());
}

TEST_F(KubernetesTest, FourPodsOfEachSampleThatSpansThemTrainAsTwoReplicas) {
  if (!std::filesystem::exists(LIGHTSHIP_BIN_FOLDER "/sharded")) {
    GTEST_SKIP() << "the examples have not been built";
  }
  Install("base", "samples/multi-node", "sharded");
  Lighthouse().Start();
  node_->Prepare("lightship", "daemonset/sidecar").Start();
  for (const auto& [folder, workload] : kSamplesThatSpanPods) {
    SCOPED_TRACE(folder);
    Apply(absl::StrCat("samples/", folder));
    std::vector<Pod*> pods;
    for (int index = 0; index < 4; ++index) {
      Pod& pod = node_->Prepare("training", workload, index);
      pod.spec.command.back() = "20";
      // With this, replicas that shared a name or were in different runs would never start.
      pod.spec.environment["LIGHTSHIP_MIN_REPLICAS"] = "2";
      pod.Start();
      pods.push_back(&pod);
    }
    std::string output;
    for (Pod* pod : pods) {
      EXPECT_EQ(pod->process->Wait(), 0);
      output += pod->process->output();
    }
    EXPECT_THAT(output, testing::ContainsRegex("step 20: loss [^\n]*, 2 replicas"));
  }
}

}  // namespace
}  // namespace lightship::test
