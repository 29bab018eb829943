#include "tests/deploy/cluster_fixture.h"

#include <filesystem>
#include <utility>

namespace lightship::test {

void ClusterTest::SetUp() {
  if (!ApiServer::Needed()) return;
  server_ = &ApiServer::Shared();
  node_.emplace(*server_);
  static bool defined = false;
  if (std::exchange(defined, true)) return;
  const std::string crds = LIGHTSHIP_SOURCE_FOLDER "/tests/deploy/stand-in-crds.yaml";
  Kubectl({"apply", "--filename", crds});
  Kubectl({"wait", "--for=condition=Established", "--timeout=2m", "--filename", crds});
}

std::string ClusterTest::Combine(const std::string& resource,
                                 const std::vector<std::string>& components) const {
  // kustomize refuses absolute paths.
  const auto path = [&](const std::string& folder) {
    return std::filesystem::relative(kManifests + folder, files_.path()).string();
  };
  Json kustomization = {{"resources", Json::array({path(resource)})}};
  for (const std::string& name : components) {
    kustomization["components"].push_back(path("components/" + name));
  }
  WriteFile(files_ / "kustomization.yaml", kustomization.dump());
  return files_.path();
}

ChildProcess ClusterTest::Submit(const Json& object, std::vector<std::string> verb) const {
  WriteFile(files_ / "object.json", object.dump());
  verb.push_back("--filename=" + (files_ / "object.json"));
  return ChildProcess(server_->KubectlSpec(verb));
}

void ClusterTest::Put(const char* kind, const std::string& space, const std::string& name,
                      Json object) const {
  object.update({{"apiVersion", "v1"}, {"kind", kind}});
  object["metadata"] = {{"namespace", space}, {"name", name}};
  ASSERT_EQ(Submit(object, {"apply"}).Wait(), 0);
}

void ClusterTest::ExpectRestricted(const std::string& space, const std::string& workload) const {
  const std::vector<std::string> dry_run = {"create", "--dry-run=server", "--validate=strict"};
  Json pod = node_->PodOf(space, workload);
  EXPECT_EQ(Submit(pod, dry_run).Wait(), 0) << workload;
  pod["spec"]["containers"][0].erase("securityContext");
  Submit(pod, dry_run).AwaitLine("violates PodSecurity \"restricted");
}

}  // namespace lightship::test
