// A Learner as a program, which trains until it is killed and prints its notes. It takes its
// options from the environment, and the seed of its weights as an argument.

#include <chrono>
#include <exception>
#include <iostream>
#include <string>
#include <thread>

#include "tests/gradients/learner.h"
#include "tests/support/wait.h"

int main(int argc, char** argv) try {
  namespace test = lightship::test;
  const auto manager = test::Require(lightship::Manager::Connect());
  // One write, so that a log line cannot split it.
  const auto print = [](const test::Note& note) {
    std::cout << note.ToLine() + "\n" << std::flush;
  };
  test::Learner learner(*manager, print, argc > 1 ? std::stoull(argv[1]) : 0);
  while (true) {
    test::Begin(*manager);
    // About as long as the reduction and the vote, so that kills fall in all three.
    learner.Compute([] { std::this_thread::sleep_for(std::chrono::microseconds(300)); });
    learner.Commit();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
