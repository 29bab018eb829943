#include "tests/support/programs.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace lightship::test {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

class NoAmbientCluster final : public testing::Environment {
 public:
  void SetUp() override {
    std::vector<std::string> names;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string variable = *entry;
      names.push_back(variable.substr(0, variable.find('=')));
    }
    for (const std::string& name : names) {
      const std::string word = absl::AsciiStrToLower(name);
      if (word.starts_with("kube") || word.starts_with("etcd") || word.ends_with("_proxy")) {
        unsetenv(name.c_str());
      }
    }
  }
};

[[maybe_unused]] const testing::Environment* const kNoAmbientCluster =
    testing::AddGlobalTestEnvironment(new NoAmbientCluster);

void ReportMissing(const std::string& name) {
  if (Variable("CI") == "true") FAIL() << name << " is missing; see scripts/test-servers --help";
  GTEST_SKIP() << name << " is missing; see scripts/test-servers --help";
}

}  // namespace

std::string FindProgram(const std::string& name) {
  std::string cache = Variable("XDG_CACHE_HOME");
  if (cache.empty()) cache = Variable("HOME") + "/.cache";
  std::vector<std::string> folders = absl::StrSplit(Variable("PATH"), ':', absl::SkipEmpty());
  folders.insert(folders.begin(), cache + "/lightship/kubernetes/bin");
  for (const std::string& folder : folders) {
    std::string path = absl::StrCat(folder, "/", name);
    if (access(path.c_str(), X_OK) == 0) return path;
  }
  return "";
}

bool NeedPrograms(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!FindProgram(name).empty()) continue;
    ReportMissing(name);
    return false;
  }
  return true;
}

std::string RunProgram(ChildProcess::Spec spec) {
  const std::string command = absl::StrJoin(spec.command, " ");
  ChildProcess process(std::move(spec));
  if (process.Wait() != 0) throw std::runtime_error(command + " failed");
  return process.output();
}

SelfSigned::SelfSigned() {
  RunProgram({.command = {FindProgram("openssl"), "req", "-x509", "-nodes", "-newkey", "ec",
                          "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", "/CN=test", "-addext",
                          "subjectAltName=IP:127.0.0.1", "-keyout", key(), "-out", cert()}});
}

}  // namespace lightship::test
