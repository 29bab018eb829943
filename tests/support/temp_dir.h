#pragma once

#include <filesystem>
#include <string>

namespace lightship::test {

// A new directory, which is removed with its contents.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

std::string ReadFile(const std::filesystem::path& path);

// Rewrites the file in place, so that a bind mount of it sees the change.
void WriteFile(const std::filesystem::path& path, const std::string& bytes);

}  // namespace lightship::test
