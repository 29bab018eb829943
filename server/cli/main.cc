// The command line's grammar. It is all here because CLI11 is slow to compile; each command's work
// is in a file of its own, behind a plain struct of flags.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "lib/base/text.h"
#include "lib/base/variables.h"
#include "server/cli/lighthouse_command.h"
#include "server/cli/read_command.h"
#include "server/cli/remove_command.h"
#include "server/cli/run_command.h"
#include "server/cli/sidecar_command.h"
#include "server/cli/token_command.h"

namespace lightship::cli {
namespace {

constexpr int kUsageError = 2;

void AddHealth(CLI::App& command, std::string& address) {
  command.add_option("--health", address, "Answer gRPC health checks here, in plain text")
      ->type_name("ADDRESS");
}

void AddListen(CLI::App& command, std::vector<std::string>& listen) {
  command
      .add_option("--listen", listen,
                  "HOST:PORT or unix:PATH, or several with commas. Port 0 picks a free one")
      ->type_name("ADDRESS")
      ->allow_extra_args(false)
      ->default_str(listen.front());
}

void AddStopGrace(CLI::App& command, std::string& grace) {
  command
      .add_option("--stop-grace", grace,
                  "After SIGTERM, the longest to stay for trainers that drain or move to another")
      ->type_name("DURATION")
      ->default_str(grace);
}

void AddHttpHosts(CLI::App& command, std::vector<std::string>& hosts) {
  command.add_option("--http-host", hosts, "A DNS name by which --http is called with no token")
      ->type_name("NAME")
      ->allow_extra_args(false)
      ->delimiter(',');
}

void AddLogging(CLI::App& command, std::string& level, std::string& format) {
  command.add_option("--log-format", format, "text or json")->type_name("FORMAT");
  command.add_option("--log-level", level, "debug, info, warning, error or off")
      ->type_name("LEVEL");
}

CLI::Option* AddFile(CLI::App& command, const char* name, std::string& path, const char* help) {
  return command.add_option(name, path, help)->type_name("FILE");
}

void AddCertificate(CLI::App& command, net::TlsFiles& tls) {
  AddFile(command, "--tls-cert", tls.cert, "This program's TLS certificate, in PEM");
  AddFile(command, "--tls-key", tls.key, "Its private key");
}

void AddServerSecurity(CLI::App& command, net::TlsFiles& tls, bool& insecure) {
  AddCertificate(command, tls);
  AddFile(command, "--tls-client-ca", tls.ca,
          "Admit only clients with a certificate from this authority");
  command.add_flag("--insecure", insecure, "Serve other machines without asking who they are");
}

CLI::App* AddLighthouse(CLI::App& app, LighthouseFlags& flags) {
  CLI::App* command = app.add_subcommand("lighthouse", "Keep quorums and decide commits for jobs");
  AddListen(*command, flags.listen);
  command
      ->add_option("--store", flags.store,
                   "Where records are kept: file:DIRECTORY, etcd:HOSTS, kubernetes: or memory:. "
                   "Default: the directory lightship in $XDG_STATE_HOME or ~/.local/state")
      ->type_name("URI");
  command
      ->add_option("--advertise", flags.advertise,
                   "Where standbys on the same store send ranks: a host, an interface or a subnet. "
                   "Default: the first --listen beyond loopback")
      ->type_name("ADDRESS");
  command
      ->add_option("--lease", flags.lease,
                   "How long standbys wait for this leader when it is silent. Default: 2s, or 10s "
                   "with the kubernetes: store")
      ->type_name("DURATION");
  AddStopGrace(*command, flags.stop_grace);
  command
      ->add_option("--keep-finished", flags.keep_finished,
                   "How long a finished or abandoned job's record is kept. Default: 7d")
      ->type_name("DURATION");
  AddHealth(*command, flags.health);
  command
      ->add_option(
          "--http", flags.http,
          "Where to serve the dashboard and /metrics, or off. Default: 127.0.0.1:29512, or "
          "a free port if that is taken")
      ->type_name("ADDRESS");
  AddHttpHosts(*command, flags.http_hosts);
  AddFile(*command, "--token-key-file", flags.token_key_file,
          "Admit only ranks with a token made from a key in this file");
  AddFile(*command, "--operator-token-file", flags.operator_token_file,
          "The token that drain, evict and cordon need");
  AddServerSecurity(*command, flags.tls, flags.insecure);
  AddLogging(*command, flags.log_level, flags.log_format);
  return command;
}

CLI::App* AddToken(CLI::App& app, TokenFlags& flags) {
  CLI::App* command = app.add_subcommand("token", "Print the token that opens one job");
  command->add_option("--job", flags.job, "The job's name")->type_name("JOB");
  command->add_flag("--viewer", flags.viewer,
                    "In its place, one that shows every job and opens none");
  AddFile(*command, "--token-key-file", flags.token_key_file, "The same as the lighthouse's")
      ->required();
  return command;
}

CLI::App* AddSidecar(CLI::App& app, SidecarFlags& flags) {
  CLI::App* command = app.add_subcommand("sidecar", "Speak for this node's trainers on one stream");
  command->add_option("--lighthouse", flags.lighthouse, "Its address, or several with commas")
      ->type_name("ADDRESS")
      ->required();
  AddListen(*command, flags.listen);
  command
      ->add_option("--node", flags.node,
                   "Its name for drain, evict and cordon. Default: the host's")
      ->type_name("NAME");
  AddStopGrace(*command, flags.stop_grace);
  AddHealth(*command, flags.health);
  command->add_option("--http", flags.http, "Serve /metrics here")->type_name("ADDRESS");
  AddFile(*command, "--http-token-file", flags.http_token_file, "The token that /metrics needs");
  AddHttpHosts(*command, flags.http_hosts);
  AddFile(*command, "--tls-ca", flags.lighthouse_ca,
          "Use TLS to the lighthouse, and trust this authority");
  AddServerSecurity(*command, flags.tls, flags.insecure);
  AddLogging(*command, flags.log_level, flags.log_format);
  return command;
}

void AddConnection(CLI::App& command, std::string& address, net::TlsFiles& tls) {
  command.add_option("--address", address, "The lighthouse, or several with commas")
      ->type_name("ADDRESS")
      ->envname("LIGHTSHIP_ADDRESS")
      ->default_str(address);
  AddFile(command, "--tls-ca", tls.ca, "Use TLS, and trust this authority")
      ->envname("LIGHTSHIP_TLS_CA");
  AddCertificate(command, tls);
}

CLI::App* AddRead(CLI::App& app, const char* name, const char* help, ReadFlags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  AddConnection(*command, flags.address, flags.tls);
  command->add_option("--job", flags.job, "Only this job")->type_name("JOB");
  command->add_flag("--json", flags.json, "Print JSON, one object to a line");
  command->add_flag("--watch", flags.watch, "Go on until interrupted");
  AddFile(*command, "--token-file", flags.token_file, "Holds a job's, viewer's or operator's token")
      ->envname("LIGHTSHIP_TOKEN_FILE");
  command->add_option("--timeout", flags.timeout, "The longest to wait for a leader")
      ->type_name("DURATION")
      ->default_str(flags.timeout);
  return command;
}

void AddOperator(CLI::App& command, RemoveFlags& flags) {
  AddFile(command, "--token-file", flags.token_file, "Holds the operator token");
  command.add_option("--timeout", flags.timeout, "The longest to wait. Default: 10s")
      ->type_name("DURATION");
}

CLI::App* AddRemove(CLI::App& app, const char* name, const char* help, RemoveFlags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  AddConnection(*command, flags.address, flags.tls);
  command->add_option("--job", flags.job, "The replica's job")->type_name("JOB");
  command->add_option("--replica", flags.replica, "One replica of that job")->type_name("NAME");
  command->add_option("--node", flags.node, "Every replica with a rank on this node")
      ->type_name("NAME");
  AddOperator(*command, flags);
  return command;
}

CLI::App* AddCordon(CLI::App& app, const char* name, const char* help, RemoveFlags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  AddConnection(*command, flags.address, flags.tls);
  command->add_option("--node", flags.node, "The node's name")->type_name("NAME")->required();
  AddOperator(*command, flags);
  return command;
}

// Prints an error directly, since logging may be off, and returns the exit code.
int Report(const CLI::App& command, const absl::Status& status) {
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "lightship " + command.get_name() + ": " + base::Printable(status.message()) + "\n";
  return EXIT_FAILURE;
}

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* command =
      app.add_subcommand("run", "Run trainers on this machine, restarting what fails");
  const auto add = [&](const char* name, const char* type, auto& value, const char* help) {
    return command->add_option(name, value, help)->type_name(type);
  };
  add("--replicas", "N", flags.replicas,
      "How many replicas to start, named a, b, c and so on. With --address, how many have ranks "
      "on this node. Default then: 1");
  add("--ranks-per-replica", "N", flags.ranks_per_replica,
      "The processes in each, on all its nodes. Default: one for each node");
  add("--address", "ADDRESS", flags.address,
      "Be one node's agent in a job on this lighthouse. Several addresses go with commas");
  add("--nodes-per-replica", "N", flags.nodes_per_replica,
      "With --address, how many agents share each replica. Default: LWS_GROUP_SIZE, or 1");
  add("--max-restarts", "N", flags.max_restarts,
      "Fail if one replica needs more restarts, not counting kills. Default: no limit. With "
      "--address, each new step starts the count afresh. Default then: 10");
  add("--stop-grace", "DURATION", flags.stop_grace,
      "From SIGTERM to SIGKILL when the run is stopped. Default: 5s, or 10min with --address");
  add("--log", "FILE", flags.log, "Copy the output to this file, replacing it");
  add("--http", "ADDRESS", flags.http,
      "Where to serve the dashboard, or off. Default: a free port");
  add("--kill-every", "DURATION", flags.kill_every,
      "SIGKILL a random replica this often, but never the last that has the state");
  add("--kill-until-step", "STEP", flags.kill_until_step, "Stop killing at this step");
  add("--seed", "N", flags.seed, "Chooses the victims. Default: random, and printed");
  command->footer(
      "The trainer's command follows --, and no shell reads it:\n"
      "  lightship run --replicas 3 --kill-every 5s -- ./train --steps 1000\n"
      "A replica is done when its ranks exit with 0. Any other end restarts all its ranks.\n"
      "With --address, it exits with 0 once training has finished, and with 75 after a drain.");
  command->allow_extras()->callback([command, &flags] { flags.unknown = command->remaining(); });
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
  SidecarFlags sidecar_flags;
  const CLI::App* sidecar = AddSidecar(app, sidecar_flags);
  ReadFlags read_flags;
  const CLI::App* status =
      AddRead(app, "status", "Show how jobs stand, and why one is not moving", read_flags);
  CLI::App* events = AddRead(app, "events", "List what has happened, and its cost", read_flags);
  events->add_option("--limit", read_flags.limit, "How many of the latest. Default: 100")
      ->type_name("N");
  RemoveFlags remove_flags;
  CLI::App* drain =
      AddRemove(app, "drain", "Ask replicas to leave at a step boundary", remove_flags);
  drain->add_flag("--wait", remove_flags.wait,
                  "Return only when they have left. --timeout is then 10min by default");
  const CLI::App* evict = AddRemove(app, "evict", "Drop replicas at once", remove_flags);
  const CLI::App* cordon =
      AddCordon(app, "cordon", "Keep a node's replicas from entering any quorum", remove_flags);
  const CLI::App* uncordon = AddCordon(app, "uncordon", "Let them in again", remove_flags);
  TokenFlags token_flags;
  const CLI::App* token = AddToken(app, token_flags);
  RunFlags run_flags;
  const CLI::App* run = AddRun(app, run_flags);

  // CLI11 would reinterpret some of a trainer's arguments, such as "[1,2]".
  if (argc > 1 && std::string(argv[1]) == run->get_name()) {
    char** const end = argv + argc;
    char** const dashes = std::find(argv, end, std::string("--"));
    if (dashes != end) run_flags.command.assign(dashes + 1, end);
    argc = static_cast<int>(dashes - argv);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (lighthouse->parsed()) return Report(*lighthouse, RunLighthouse(lighthouse_flags));
  if (sidecar->parsed()) return Report(*sidecar, RunSidecar(sidecar_flags));
  // A server warns once its log is set up, and `run` leaves it to the trainers.
  if (!run->parsed()) base::WarnOfUnknownVariables();
  if (token->parsed()) return Report(*token, RunToken(token_flags));
  if (status->parsed()) return Report(*status, RunStatus(read_flags));
  if (events->parsed()) return Report(*events, RunEvents(read_flags));
  if (drain->parsed()) return Report(*drain, RunDrain(remove_flags));
  if (evict->parsed()) return Report(*evict, RunEvict(remove_flags));
  if (cordon->parsed()) return Report(*cordon, RunCordon(remove_flags, /*cordoned=*/true));
  if (uncordon->parsed()) return Report(*uncordon, RunCordon(remove_flags, /*cordoned=*/false));
  if (run->parsed()) return RunJob(run_flags);
  std::cerr << app.help();
  return kUsageError;
}

}  // namespace
}  // namespace lightship::cli

int main(int argc, char** argv) { return lightship::cli::Main(argc, argv); }
