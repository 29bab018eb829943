# A trainer that uses GradientSync, on a thread or as a program, and the checker of its reports.
lightship_test_library(lightship_test_learner
  SOURCES journal.cc learner.cc
  DEPS lightship_client_core lightship_test_history lightship_test_support)
lightship_binary(test_learner SOURCES learner_main.cc DEPS lightship_test_learner)

lightship_test(gradients_test LABEL in-process
  SOURCES audit_test.cc mismatch_test.cc norm_test.cc quantized_test.cc reduction_test.cc
          retry_test.cc rolling_test.cc sharded_test.cc
  DEPS lightship_sidecar lightship_test_job lightship_test_learner)

lightship_test(gradients_kill_test LABEL process TIMEOUT 300
  SOURCES kill_test.cc
  DEPS lightship_test_job lightship_test_learner)
add_dependencies(gradients_kill_test test_learner)
target_compile_definitions(gradients_kill_test PRIVATE
  LIGHTSHIP_TEST_LEARNER="$<TARGET_FILE:test_learner>")

if(TARGET sharded)
  lightship_test(sharded_example_test LABEL process
    SOURCES example_test.cc
    DEPS lightship_test_support)
  add_dependencies(sharded_example_test lightship_cli sharded)
  target_compile_definitions(sharded_example_test PRIVATE
    LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>" SHARDED_EXAMPLE="$<TARGET_FILE:sharded>")
endif()
