lightship_test(chaos_test LABEL process TIMEOUT 600
  SOURCES chaos_test.cc faults.cc network.cc partitions_test.cc cluster.cc
  DEPS lightship_test_job lightship_test_servers)
target_compile_definitions(chaos_test PRIVATE LIGHTSHIP_BINARY="$<TARGET_FILE:lightship_cli>")
