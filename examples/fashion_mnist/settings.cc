#include "settings.h"

#include <CLI/CLI.hpp>
#include <cstdlib>

Settings Settings::Parse(int argc, char** argv) {
  Settings settings;
  CLI::App app("Trains a classifier on Fashion-MNIST. Start it with `lightship run`.");
  app.option_defaults()->always_capture_default();
  const CLI::Range positive(1, 1'000'000'000, "");
  app.add_option("--data", settings.data, "The folder with the four data files");
  app.add_option("--steps", settings.steps, "The updates to train for")->check(positive);
  app.add_option("--batch-size", settings.batch_size, "The images in a batch")
      ->check(CLI::Range(1, 65'536, ""));
  app.add_option("--global-batches", settings.global_batches,
                 "The batches in a step, which the replicas share out")
      ->check(positive);
  app.add_option("--checkpoint", settings.checkpoint, "A file to save to and resume from");
  app.add_option("--checkpoint-every", settings.checkpoint_every, "The steps between checkpoints")
      ->check(positive);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error));
  }
  return settings;
}
