// deploy/kubernetes on a real API server, with its pods' commands as processes.
#include <gmock/gmock.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "tests/deploy/handover.h"
#include "tests/deploy/node.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kManifests = LIGHTSHIP_SOURCE_FOLDER "/deploy/kubernetes/";
constexpr const char* kTokenKey =
    "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
constexpr int kLighthousePort = 29510;

class KubernetesTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!ApiServer::Needed()) return;
    server_ = &ApiServer::Shared();
    node_.emplace(*server_);
  }

  std::string Kubectl(const std::vector<std::string>& arguments) const {
    return server_->Kubectl(arguments);
  }

  // Warnings are errors here, because the API server only warns of a template that breaks the pod
  // security profile.
  void Apply(const std::string& folder) const {
    Kubectl(
        {"apply", "--kustomize", kManifests + folder, "--validate=strict", "--warnings-as-errors"});
  }

  // Deletes the old Job first, since a Job's template cannot be changed.
  void ApplySample(const std::string& folder) const {
    Kubectl({"delete", "job", "--all", "--namespace=training"});
    Apply(folder);
  }

  // `verb` is "apply" or "create", with its flags.
  ChildProcess Submit(const Json& object, std::vector<std::string> verb) const {
    WriteFile(files_ / "object.json", object.dump());
    verb.push_back("--filename=" + (files_ / "object.json"));
    return ChildProcess(server_->KubectlSpec(verb));
  }

  void Put(const char* kind, const std::string& space, const std::string& name, Json object) const {
    object.update({{"apiVersion", "v1"}, {"kind", kind}});
    object["metadata"] = {{"namespace", space}, {"name", name}};
    ASSERT_EQ(Submit(object, {"apply"}).Wait(), 0);
  }

  void PutSecret(const std::string& space, const std::string& name, const Json& files) const {
    Put("Secret", space, name, {{"stringData", files}});
  }

  void ExpectRestricted(const std::string& space, const std::string& workload) const {
    const std::vector<std::string> dry_run = {"create", "--dry-run=server"};
    Json pod = node_->PodOf(space, workload);
    EXPECT_EQ(Submit(pod, dry_run).Wait(), 0) << workload;
    pod["spec"]["containers"][0].erase("securityContext");
    Submit(pod, dry_run).AwaitLine("violates PodSecurity \"restricted");
  }

  // Follows docs/kubernetes.md, and leaves no record from an earlier test.
  void Install(const std::string& folder, const std::string& sample) const {
    Apply(folder);
    ApplySample(sample);
    Kubectl({"delete", "leases,configmaps", "--namespace=lightship", "--selector=lightship-store"});
    PutSecret("lightship", "lightship-tokens",
              {{"token-key", kTokenKey}, {"operator-token", std::string(64, 'f')}});
    WriteFile(files_ / "key", kTokenKey);
    const std::string token =
        RunProgram({.command = {LIGHTSHIP_BINARY, "token", "--job", "fashion-mnist",
                                "--token-key-file", files_ / "key"}});
    PutSecret("training", "fashion-mnist-token", {{"token", token}});
  }

  Pod& Lighthouse() { return node_->Prepare("lightship", "deployment/lighthouse"); }

  std::string Holder() const {
    return Kubectl({"get", "lease", "lightship.leader", "--namespace=lightship",
                    "--output=jsonpath={.spec.holderIdentity}"});
  }

  void TrainThroughHandovers();

  ApiServer* server_ = nullptr;
  TempDir files_;
  std::optional<Node> node_;
};

TEST_F(KubernetesTest, EveryFolderAppliesAndItsPodsAreRestricted) {
  const std::string crd = LIGHTSHIP_SOURCE_FOLDER "/tests/deploy/prometheus-rule-crd.yaml";
  Kubectl({"apply", "--filename", crd});
  Kubectl({"wait", "--for=condition=Established", "--filename", crd});
  std::set<std::string> installations = {"base"};
  for (const auto& entry :
       std::filesystem::directory_iterator(kManifests + std::string("overlays"))) {
    installations.insert("overlays/" + entry.path().filename().string());
  }
  for (const std::string& folder : installations) {
    Apply(folder);
    ExpectRestricted("lightship", "deployment/lighthouse");
    ExpectRestricted("lightship", "daemonset/sidecar");
  }
  for (const char* sample : {"samples/job", "samples/job-tls"}) {
    ApplySample(sample);
    // A real cluster's controller would create this.
    Put("ServiceAccount", "training", "default", Json::object());
    ExpectRestricted("training", "job/fashion-mnist");
  }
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

  // Use the sample's environment variables, but with the test trainer, whose history can be
  // checked.
  const Names members = {"0", "1", "2"};
  Job job(Job::kProcesses, {.min_replicas = 3, .heartbeat_timeout = absl::FromChrono(kPatience)});
  job.environment = node_->Prepare("training", "job/fashion-mnist").spec.environment;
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

}  // namespace
}  // namespace lightship::test
