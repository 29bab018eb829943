add_subdirectory(src/state)

lightship_library(lightship_client_core
  SOURCES src/agent_reporter.cc src/config.cc src/data_plane.cc src/epoch_groups.cc src/healer.cc
          src/link_tester.cc src/manager.cc src/rank_driver.cc src/sigterm.cc src/step_loop.cc
          src/gradients/buckets.cc src/gradients/error_feedback.cc src/gradients/gradient_sync.cc
          src/gradients/layout_check.cc src/gradients/norm.cc
  DEPS lightship_collective lightship_protocol lightship_state lightship_uplink)
target_include_directories(lightship_client_core PUBLIC include)

include(package.cmake)
