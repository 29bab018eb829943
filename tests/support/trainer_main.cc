// The test trainer as a program. It takes its options from the environment and its commands from
// standard input, and prints one line per event:
//
//   printf 'steps 100\ncue started kill 50\nstart\n' | LIGHTSHIP_REPLICA=a test_trainer

#include <unistd.h>

#include <exception>
#include <iostream>

#include "tests/support/training_loop.h"

int main() try {
  namespace test = lightship::test;
  return test::Train([] { return lightship::Manager::Connect(); }, STDIN_FILENO,
                     [](const test::Event& event) {
                       // One write, so that a log line cannot split it.
                       std::cout << event.ToString() + "\n" << std::flush;
                     });
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
