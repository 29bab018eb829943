# Processes, sockets, files and waits.
lightship_library(lightship_test_support
  SOURCES child_process.cc lines.cc log_capture.cc loopback.cc tcp_proxy.cc temp_dir.cc wait.cc
  DEPS lightship_net GTest::gtest)
