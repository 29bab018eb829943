// Stands in for libFuzzer, with any compiler: gives a target COUNT inputs from a fixed seed.

#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

#include "tests/fuzz/choices.h"

int main(int argc, char** argv) {
  const int count = argc == 2 ? std::atoi(argv[1]) : 0;
  if (count <= 0) {
    std::cerr << "usage: " << argv[0] << " COUNT\n";
    return 2;
  }
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  for (int i = 0; i < count; ++i) {
    std::vector<uint8_t> input(random() % 512);
    for (uint8_t& byte : input) byte = static_cast<uint8_t>(random());
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
}
