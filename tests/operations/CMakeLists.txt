lightship_test(relay_test LABEL unit
  SOURCES election_test.cc limits_test.cc relay_test.cc
  DEPS lightship_protocol)

lightship_test(access_test LABEL in-process
  SOURCES access_test.cc authority.cc
  DEPS lightship_sidecar lightship_test_job)

lightship_test(control_plane_test LABEL process
  SOURCES ../server/raw_client.cc authority.cc control_plane_test.cc fairness_test.cc
  DEPS lightship_sidecar lightship_test_job)
target_compile_definitions(control_plane_test PRIVATE
  LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>")

lightship_test(failover_test LABEL process
  SOURCES failover_test.cc
  DEPS lightship_sidecar lightship_test_job)
