// deploy/helm, beside the kustomize folders and on a real API server.
#include <gmock/gmock.h>

#include <map>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/deploy/cluster_fixture.h"

namespace lightship::test {
namespace {

constexpr const char* kChart = LIGHTSHIP_SOURCE_FOLDER "/deploy/helm/lightship";

// Drops the fields that are null or an empty list, both of which Kubernetes takes as absent.
void DropEmptyFields(Json& value) {
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end();) {
    DropEmptyFields(*item);
    const bool empty = item->is_null() || *item == Json::array();
    item = value.is_object() && empty ? value.erase(item) : std::next(item);
  }
}

class HelmTest : public ClusterTest {
 protected:
  void SetUp() override {
    if (NeedPrograms({"helm"})) ClusterTest::SetUp();
  }

  // Helm takes the same --kubeconfig and home as kubectl, and no settings from this process.
  ChildProcess::Spec HelmSpec(const std::vector<std::string>& arguments) const {
    ChildProcess::Spec spec = server_->KubectlSpec(arguments);
    spec.command[0] = FindProgram("helm");
    for (const char* name : {"HELM_KUBEAPISERVER", "HELM_KUBECONTEXT", "HELM_DRIVER"}) {
      spec.environment[name] = "";
    }
    return spec;
  }

  void Helm(const std::vector<std::string>& arguments) const { RunProgram(HelmSpec(arguments)); }

  // The objects that `source` makes, by KIND/NAME.
  Json Objects(const std::string& source) const {
    std::istringstream text(
        Kubectl({"create", "--dry-run=client", "--validate=false", "--output=json", source}));
    Json objects = Json::object();
    for (Json object; !(text >> std::ws).eof();) {
      text >> object;
      DropEmptyFields(object);
      const std::string kind = object.at("kind");
      const std::string name = object.at("metadata").at("name");
      objects[absl::StrCat(kind, "/", name)] = object;
    }
    return objects;
  }

  // `values` are as for --set.
  Json Render(const std::string& space, const std::string& values) const {
    const TempDir folder;
    Helm({"template", "lightship", kChart, "--namespace", space, "--set=" + values, "--output-dir",
          folder.path()});
    return Objects("--filename=" + (folder / "lightship/templates"));
  }
};

TEST_F(HelmTest, TheChartRendersWhatKustomizeDoes) {
  const std::map<std::string, std::vector<std::string>> components_by_values = {
      {"", {}},
      {"tls.enabled=true", {"tls"}},
      {"monitoring.enabled=true", {"monitoring"}},
      {"tls.enabled=true,tls.certManager.enabled=true,monitoring.enabled=true,"
       "networkPolicy.hostNetwork=true",
       {"tls", "cert-manager", "monitoring", "monitoring-tls", "host-network"}}};
  for (const auto& [values, components] : components_by_values) {
    SCOPED_TRACE(values);
    Json chart = Render("lightship", values);
    Json kustomized = Objects("--kustomize=" + Combine("base", components));
    // A chart cannot own the namespace that it is installed in, and kustomize cannot make tokens.
    EXPECT_EQ(kustomized.erase("Namespace/lightship"), 1);
    EXPECT_EQ(chart.erase("Secret/lightship-tokens"), 1);
    EXPECT_EQ(Json::diff(kustomized, chart).dump(2), "[]");
  }
}

TEST_F(HelmTest, NothingNamesTheUsualNamespaceWhenTheChartGoesInAnother) {
  const std::string objects =
      Render("other",
             "tls.enabled=true,tls.certManager.enabled=true,monitoring.enabled=true,"
             "networkPolicy.hostNetwork=true")
          .dump();
  for (const char* trace : {R"("namespace":"lightship")", R"(namespace=\"lightship\")",
                            ".lightship.svc", "lightship-lighthouse"}) {
    EXPECT_FALSE(absl::StrContains(objects, trace)) << trace;
  }
}

TEST_F(HelmTest, ValuesReachTheObjects) {
  Json objects = Render(
      "lightship",
      "image.repository=example.com/ship,image.tag=v9,image.pullSecrets={pull},"
      "tokens.generate=false,lighthouse.replicas=3,lighthouse.extraArgs={--store=file:/a: #b},"
      "sidecar.priorityClassName=mine,sidecar.nodeSelector.pool=gpu,"
      "tls.enabled=true,tls.certManager.enabled=true,tls.certManager.issuerRef.name=ours,"
      "monitoring.enabled=true,monitoring.labels.release=watch");
  Json& lighthouse = objects["Deployment/lighthouse"]["spec"];
  Json& sidecar = objects["DaemonSet/sidecar"]["spec"]["template"]["spec"];
  EXPECT_EQ(lighthouse["replicas"], 3);
  EXPECT_EQ(lighthouse["template"]["spec"]["containers"][0]["args"].back(), "--store=file:/a: #b");
  EXPECT_EQ(sidecar["containers"][0]["image"], "example.com/ship:v9");
  EXPECT_EQ(sidecar["imagePullSecrets"][0]["name"], "pull");
  EXPECT_EQ(sidecar["priorityClassName"], "mine");
  EXPECT_EQ(sidecar["nodeSelector"]["pool"], "gpu");
  EXPECT_EQ(objects["Certificate/sidecar"]["spec"]["issuerRef"]["name"], "ours");
  EXPECT_EQ(objects["PodMonitor/lightship"]["metadata"]["labels"]["release"], "watch");
  for (const char* name :
       {"Secret/lightship-tokens", "PriorityClass/lightship-sidecar", "Issuer/lightship"}) {
    EXPECT_FALSE(objects.contains(name)) << name;
  }
}

TEST_F(HelmTest, WrongValuesAreRefusedByName) {
  const std::map<std::string, std::string> complaints = {
      {"lighthouse.replica=3", "replica"},
      {"lighthouse.replicas=0", "replicas"},
      {"tls.certManager.issuerRef.kind=Issuer", "name"},
      {"tls.certManager.enabled=true", "set tls.enabled too"}};
  for (const auto& [values, complaint] : complaints) {
    ChildProcess helm(HelmSpec({"template", "lightship", kChart, "--set=" + values}));
    EXPECT_EQ(helm.Wait(), 1) << values;
    EXPECT_THAT(helm.output(), testing::ContainsRegex("Error: .*" + complaint));
  }
}

TEST_F(HelmTest, GeneratedTokensWorkAndOutlastAnUpgradeAndAReinstallation) {
  const auto install = [&](const char* space, const char* values) {
    Helm({"upgrade", "--install", "lightship", kChart, "--namespace", space, "--create-namespace",
          "--set", values});
    return Json::parse(Kubectl(
        {"get", "secret/lightship-tokens", "--namespace", space, "--output=jsonpath={.data}"}));
  };
  const Json tokens = install("first", "lighthouse.replicas=2");
  EXPECT_NE(tokens.at("token-key"), tokens.at("operator-token"));
  EXPECT_NE(install("second", "lighthouse.replicas=2").at("token-key"), tokens.at("token-key"));
  EXPECT_EQ(install("first", "monitoring.enabled=true"), tokens);
  Helm({"uninstall", "lightship", "--namespace=first"});
  EXPECT_EQ(install("first", "lighthouse.replicas=3"), tokens);

  Pod& lighthouse = node_->Prepare("first", "deployment/lighthouse");
  lighthouse.Start();
  lighthouse.process->AwaitLine("leading");
  const auto status = [&](const char* file) {
    return ChildProcess(
               {.command = {LIGHTSHIP_BINARY, "status", "--address", lighthouse.address(29510),
                            "--token-file",
                            lighthouse.root / absl::StrCat("etc/lightship/tokens/", file)}})
        .Wait();
  };
  EXPECT_EQ(status("operator-token"), 0);
  EXPECT_NE(status("token-key"), 0);
}

}  // namespace
}  // namespace lightship::test
