#pragma once

#include <string>
#include <vector>

#include "tests/support/child_process.h"
#include "tests/support/temp_dir.h"

// Helpers that find and run other projects' programs, such as etcd. A test that links this starts
// with no variable that could point it, or its children, to a proxy or to somebody's cluster.
namespace lightship::test {

// The path of a program from scripts/test-servers or on PATH, or empty.
std::string FindProgram(const std::string& name);

// False if one is missing. The running test is then skipped, or failed if CI is true.
bool NeedPrograms(const std::vector<std::string>& names);

// Runs a program to its end, and returns its output. Throws unless it exits with 0.
std::string RunProgram(ChildProcess::Spec spec);

// A new key, and a certificate for 127.0.0.1 that is its own authority and serves both ends.
class SelfSigned {
 public:
  SelfSigned();

  std::string cert() const { return directory_ / "tls.crt"; }
  std::string key() const { return directory_ / "tls.key"; }

 private:
  TempDir directory_;
};

}  // namespace lightship::test
