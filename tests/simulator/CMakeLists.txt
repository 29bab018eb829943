# A library of its own, because test programs are not optimised.
lightship_library(lightship_simulator
  SOURCES checker.cc cluster.cc data_plane.cc faults.cc history.cc job.cc lighthouse_host.cc
          network.cc rank_host.cc scheduler.cc simulation.cc step_checker.cc store.cc
          supervisor.cc trainer.cc world.cc
  DEPS lightship_protocol absl::str_format)
# Its files are small and its headers heavy.
set_target_properties(lightship_simulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)

lightship_binary(lightship_simulate SOURCES main.cc DEPS lightship_simulator)
