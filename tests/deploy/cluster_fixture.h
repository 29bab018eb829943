#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "tests/deploy/node.h"

namespace lightship::test {

inline constexpr const char* kManifests = LIGHTSHIP_SOURCE_FOLDER "/deploy/kubernetes/";

// A test with the shared API server, which knows the kinds in stand-in-crds.yaml, and a node.
class ClusterTest : public testing::Test {
 protected:
  void SetUp() override;

  std::string Kubectl(const std::vector<std::string>& arguments) const {
    return server_->Kubectl(arguments);
  }

  // Writes a kustomization of a user's own from folders of deploy/kubernetes. Returns its folder.
  std::string Combine(const std::string& resource,
                      const std::vector<std::string>& components) const;

  // `verb` is "apply" or "create", with its flags.
  ChildProcess Submit(const Json& object, std::vector<std::string> verb) const;

  void Put(const char* kind, const std::string& space, const std::string& name, Json object) const;

  // The namespace must admit the workload's pod, and refuse it without its securityContext.
  void ExpectRestricted(const std::string& space, const std::string& workload) const;

  ApiServer* server_ = nullptr;
  TempDir files_;
  std::optional<Node> node_;
};

}  // namespace lightship::test
