#include "tests/deploy/node.h"

#include <algorithm>
#include <filesystem>
#include <regex>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/support/probe.h"
#include "tests/support/wait.h"

namespace lightship::test {
namespace {

using Replacements = std::vector<std::pair<std::string, std::string>>;

const Json& ContainerOf(const Pod& pod) { return pod.manifest.at("spec").at("containers").at(0); }

const Json& Find(const Json& list, const char* field, const Json& wanted) {
  for (const Json& item : list) {
    if (item.at(field) == wanted) return item;
  }
  throw std::runtime_error(absl::StrCat("nothing has the ", field, " ", wanted.dump()));
}

// Looks up a field of the pod, as Kubernetes's downward API does.
std::string Field(const Json& manifest, const std::string& path) {
  std::smatch entry;
  if (std::regex_match(path, entry, std::regex(R"(metadata\.(\w+)\['(.*)'\])"))) {
    return manifest.at("metadata").at(entry.str(1)).at(entry.str(2));
  }
  if (path == "status.podIP") return "127.0.0.1";
  if (path == "spec.nodeName") return "node-1";
  return manifest.at(Json::json_pointer("/" + absl::StrReplaceAll(path, {{".", "/"}})));
}

// The substitutions that move the pod's paths into its temporary root, and its ports to the ones
// reserved for it.
Replacements Relocations(const Pod& pod) {
  Replacements moves;
  for (const Json& mount : ContainerOf(pod).value("volumeMounts", Json::array())) {
    const std::string path = mount.at("mountPath");
    moves.emplace_back(path + "/", absl::StrCat(pod.root.path(), path, "/"));
  }
  for (const auto& [port, held] : pod.ports) {
    // All pods share one address here, so a second listener on a port gets a port of its own.
    moves.emplace_back(absl::StrCat("[$(POD_IP)]:", port),
                       absl::StrCat("[127.0.0.1]:", held.port()));
    moves.emplace_back(absl::StrCat("=127.0.0.1:", port), "=127.0.0.1:0");
    moves.emplace_back(absl::StrCat(",127.0.0.1:", port), ",127.0.0.1:0");
  }
  return moves;
}

void AddVariable(Json& pod, const char* name, const std::string& value) {
  pod["spec"]["containers"][0]["env"].push_back({{"name", name}, {"value", value}});
}

Json PodOfJob(const Json& job, int index) {
  Json pod = job.at("spec").at("template");
  if (job.at("spec").value("completionMode", "") == "Indexed") {
    AddVariable(pod, "JOB_COMPLETION_INDEX", absl::StrCat(index));
  }
  return pod;
}

Json PodOfJobSet(const Json& set, int index) {
  const Json& job = set.at("spec").at("replicatedJobs").at(0).at("template");
  const int size = job.at("spec").at("completions");
  Json pod = PodOfJob(job, index % size);
  pod["metadata"]["labels"] = {
      {"batch.kubernetes.io/controller-uid", absl::StrCat("child-", index / size)},
      {"jobset.sigs.k8s.io/jobset-uid", set.at("metadata").at("uid")},
      {"jobset.sigs.k8s.io/job-index", absl::StrCat(index / size)}};
  return pod;
}

Json PodOfLeaderWorkerSet(const Json& set, int index) {
  const Json& group = set.at("spec").at("leaderWorkerTemplate");
  const int size = group.at("size");
  const std::string name = set.at("metadata").at("name");
  const std::string space = set.at("metadata").at("namespace");
  Json pod = group.at("workerTemplate");
  AddVariable(pod, "LWS_LEADER_ADDRESS",
              absl::StrCat(name, "-", index / size, ".", name, ".", space));
  AddVariable(pod, "LWS_GROUP_SIZE", absl::StrCat(size));
  AddVariable(pod, "LWS_WORKER_INDEX", absl::StrCat(index % size));
  return pod;
}

}  // namespace

void Pod::Start() {
  process = std::make_unique<ChildProcess>(spec);
  if (!ContainerOf(*this).contains("readinessProbe")) return;
  Await(spec.label + " to be ready", [this] {
    if (!process->running()) throw std::runtime_error(spec.label + " exited");
    return Passes("readinessProbe");
  });
}

bool Pod::Passes(const char* probe) const {
  return Probe(address(ContainerOf(*this).at(probe).at("grpc").at("port"))).value_or(false);
}

Json Node::Get(const std::string& space, const std::string& object) const {
  return Json::parse(server_.Kubectl({"get", object, "--namespace", space, "--output=json"}));
}

Json Node::PodOf(const std::string& space, const std::string& workload, int index) const {
  const Json owner = Get(space, workload);
  const std::string kind = owner.at("kind");
  Json pod = kind == "Job"               ? PodOfJob(owner, index)
             : kind == "JobSet"          ? PodOfJobSet(owner, index)
             : kind == "LeaderWorkerSet" ? PodOfLeaderWorkerSet(owner, index)
                                         : owner.at("spec").at("template");
  pod.update({{"apiVersion", "v1"}, {"kind", "Pod"}});
  const std::string name = owner.at("metadata").at("name");
  pod["metadata"]["namespace"] = space;
  pod["metadata"]["name"] = absl::StrCat(name, "-", index);
  return pod;
}

Pod& Node::Prepare(const std::string& space, const std::string& workload, int index) {
  Pod& pod = pods_.emplace_back();
  pod.manifest = PodOf(space, workload, index);
  pod.spec.label = pod.manifest.at("metadata").at("name");
  const Json& container = ContainerOf(pod);
  for (const Json& port : container.value("ports", Json::array())) {
    pod.ports.try_emplace(port.at("containerPort").get<int>());
  }
  Mount(pod);

  Replacements replacements = Relocations(pod);
  const auto localise = [&](const std::string& text) {
    return ResolveServices(absl::StrReplaceAll(text, replacements));
  };
  for (const Json& variable : container.at("env")) {
    const std::string name = variable.at("name");
    const std::string value =
        variable.contains("value")
            ? localise(variable.at("value"))
            : Field(pod.manifest, variable.at("valueFrom").at("fieldRef").at("fieldPath"));
    pod.spec.environment[name] = value;
    replacements.emplace_back("$(" + name + ")", value);
  }
  pod.spec.environment["PATH"] = LIGHTSHIP_BIN_FOLDER;
  pod.spec.environment["KUBERNETES_SERVICE_HOST"] = "127.0.0.1";
  pod.spec.environment["KUBERNETES_SERVICE_PORT"] = absl::StrCat(server_.port());

  for (const char* part : {"command", "args"}) {
    for (const Json& item : container.at(part)) {
      std::string word = localise(item);
      if (word.starts_with("--store=kubernetes:")) {
        server_.MountAccount(pod.root / "account", space,
                             pod.manifest.at("spec").at("serviceAccountName"));
        word += "?account=" + (pod.root / "account");
      }
      pod.spec.command.push_back(word);
    }
  }
  pod.spec.command[0] = LIGHTSHIP_BIN_FOLDER "/" + pod.spec.command[0];
  return pod;
}

void Node::Mount(Pod& pod) const {
  for (const Json& mount : ContainerOf(pod).value("volumeMounts", Json::array())) {
    const Json& volume = Find(pod.manifest.at("spec").at("volumes"), "name", mount.at("name"));
    const std::string name = volume.at("secret").at("secretName");
    const Json secret = Get(pod.manifest.at("metadata").at("namespace"), "secret/" + name);
    const std::filesystem::path folder = pod.root.path() + mount.at("mountPath").get<std::string>();
    std::filesystem::create_directories(folder);
    for (const auto& [file, encoded] : secret.at("data").items()) {
      std::string bytes;
      absl::Base64Unescape(encoded.get<std::string>(), &bytes);
      WriteFile(folder / file, bytes);
    }
  }
}

std::string Node::ResolveServices(std::string text) const {
  const std::regex service(R"(([a-z-]+)\.([a-z-]+)\.svc:(\d+))");
  for (std::smatch found; std::regex_search(text, found, service);) {
    text.replace(found.position(), found.length(),
                 Endpoints(found.str(2), found.str(1), std::stoi(found.str(3))));
  }
  return text;
}

std::string Node::Endpoints(const std::string& space, const std::string& name, int port) const {
  const Json service = Get(space, "service/" + name).at("spec");
  const Json target = Find(service.at("ports"), "port", port).at("targetPort");
  std::vector<std::string> addresses;
  for (const Pod& pod : pods_) {
    const Json& metadata = pod.manifest.at("metadata");
    if (metadata.at("namespace") != space) continue;
    Json labels = metadata.at("labels");
    labels.update(service.at("selector"));
    if (labels != metadata.at("labels")) continue;
    addresses.push_back(
        pod.address(Find(ContainerOf(pod).at("ports"), "name", target).at("containerPort")));
  }
  if (addresses.empty()) throw std::runtime_error("the Service " + name + " selects no pod");
  return absl::StrJoin(addresses, ",");
}

}  // namespace lightship::test
