# A library of its own, because test programs are not optimised.
lightship_library(lightship_simulator
  SOURCES checker.cc cluster.cc data_plane.cc faults.cc fingerprint.cc history.cc job.cc
          lighthouse_host.cc network.cc offer.cc rank_host.cc scheduler.cc session_server.cc
          sidecar_host.cc simulation.cc step_checker.cc store.cc supervisor.cc survival.cc
          trainer.cc uplink.cc world.cc
  DEPS lightship_protocol absl::str_format)

lightship_binary(lightship_simulate SOURCES main.cc DEPS lightship_simulator)

lightship_test(simulation_test LABEL simulation SOURCES simulation_test.cc
  DEPS lightship_simulator TIMEOUT 600)
lightship_test(simulator_test LABEL unit SOURCES simulator_test.cc DEPS lightship_simulator)

add_test(NAME broken_rules_fit_the_code
  COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/broken_rules.py --check)
set_tests_properties(broken_rules_fit_the_code PROPERTIES LABELS simulation)
