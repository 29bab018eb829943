#pragma once

#include <cstdint>
#include <string>

struct Settings {
  // Exits after --help or a bad flag.
  static Settings Parse(int argc, char** argv);

  std::string data = "/usr/share/datasets/fashion-mnist";
  int64_t steps = 2000;
  int batch_size = 32;
  int global_batches = 6;
  std::string checkpoint;
  int64_t checkpoint_every = 500;
};
