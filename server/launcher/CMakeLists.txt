# What the launcher decides and says, with no process, clock or gRPC.
lightship_library(lightship_launcher_core
  SOURCES agent_supervisor.cc display.cc environment.cc exit.cc kill_schedule.cc line_splitter.cc
          options.cc placement.cc replica_life.cc report.cc run_stats.cc supervisor.cc
  DEPS lightship_base lightship_protocol)

lightship_library(lightship_launcher
  SOURCES agent.cc console.cc log_file.cc meeting_link.cc output.cc rank_process.cc reaper.cc
          replica_processes.cc run.cc signals.cc
  DEPS lightship_launcher_core lightship_lighthouse lightship_net)
