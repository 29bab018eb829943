# Processes, sockets, files and waits.
lightship_test_library(lightship_test_support
  SOURCES child_process.cc lines.cc log_capture.cc loopback.cc namespaces.cc tcp_proxy.cc
          temp_dir.cc wait.cc
  DEPS lightship_net GTest::gtest)

# A small model, what a trainer reports of it, and the checker of those reports.
lightship_library(lightship_test_history
  SOURCES event.cc history.cc model.cc
  DEPS lightship_base)
lightship_test(history_test LABEL unit SOURCES history_test.cc DEPS lightship_test_history)

# A trainer that follows a script, on a thread or as a program.
lightship_test_library(lightship_test_trainer
  SOURCES script.cc training_loop.cc
  DEPS lightship_client_core lightship_test_history lightship_test_support)
lightship_binary(test_trainer SOURCES trainer_main.cc DEPS lightship_test_trainer)

# Whole jobs and their lighthouses.
lightship_test_library(lightship_test_job
  SOURCES job.cc lighthouses.cc proxied_ports.cc team.cc trainer.cc
  DEPS lightship_lighthouse lightship_test_trainer)
add_dependencies(lightship_test_job lightship_cli test_trainer)
set_source_files_properties(lighthouses.cc PROPERTIES
  COMPILE_DEFINITIONS LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>")
set_source_files_properties(trainer.cc PROPERTIES
  COMPILE_DEFINITIONS LIGHTSHIP_TEST_TRAINER="$<TARGET_FILE:test_trainer>")

# Real etcd and Kubernetes API servers.
lightship_test_library(lightship_test_servers
  SOURCES api_server.cc etcd.cc programs.cc
  DEPS lightship_store lightship_test_support)

# A kubelet's health check.
lightship_test_library(lightship_test_probe
  SOURCES probe.cc
  DEPS lightship_health_api lightship_test_support)
