// The command line's grammar. It is all here because CLI11 is slow to compile; each command's work
// is in a file of its own, behind a plain struct of flags.
#include <CLI/CLI.hpp>
#include <iostream>
#include <string>

#include "lib/base/text.h"
#include "server/cli/lighthouse_command.h"

namespace lightship::cli {
namespace {

constexpr int kUsageError = 2;

CLI::App* AddLighthouse(CLI::App& app, LighthouseFlags& flags) {
  CLI::App* command = app.add_subcommand("lighthouse", "Keep quorums and decide commits for jobs");
  command
      ->add_option("--listen", flags.listen,
                   "HOST:PORT or unix:PATH, or several with commas. Port 0 picks a free one")
      ->type_name("ADDRESS")
      ->allow_extra_args(false)
      ->default_str(flags.listen.front());
  command
      ->add_option("--store", flags.store,
                   "Where records are kept: file:DIRECTORY or memory:. Default: the directory "
                   "lightship in $XDG_STATE_HOME or ~/.local/state")
      ->type_name("URI");
  command
      ->add_option("--advertise", flags.advertise,
                   "Where standbys on the same store send ranks. Default: the first --listen")
      ->type_name("ADDRESS");
  command->add_option("--log-level", flags.log_level, "debug, info, warning, error or off")
      ->type_name("LEVEL");
  return command;
}

int Main(int argc, char** argv) {
  CLI::App app("Lightship keeps distributed training running while machines fail, leave and join.",
               "lightship");
  app.set_version_flag("--version", "lightship " LIGHTSHIP_VERSION);
  app.require_subcommand(0, 1);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return "lightship: " + base::Printable(error.what()) + "\nAdd --help to see the options.\n";
  });

  LighthouseFlags lighthouse_flags;
  const CLI::App* lighthouse = AddLighthouse(app, lighthouse_flags);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (lighthouse->parsed()) return RunLighthouse(lighthouse_flags);
  std::cerr << app.help();
  return kUsageError;
}

}  // namespace
}  // namespace lightship::cli

int main(int argc, char** argv) { return lightship::cli::Main(argc, argv); }
