#pragma once

#include <string>

namespace lightship::test {

// Moves this process into user, mount and network namespaces of its own, with no network but
// loopback. All that it makes there goes when it and its children have ended, however they end.
// The first call needs a process that has only one thread. Later ones give a new, empty network.
//
// False if the machine does not allow that. The test is then skipped, or failed if CI is true.
bool EnterNamespaces();

// Both are for after EnterNamespaces. `options` is like "size=1m".
void MountTmpfs(const std::string& path, const std::string& options = "");
void BindMount(const std::string& source, const std::string& target);

}  // namespace lightship::test
