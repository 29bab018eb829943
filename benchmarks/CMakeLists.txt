find_package(benchmark CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

lightship_binary(collective_benchmark
  SOURCES collective_benchmark.cc
  DEPS lightship_collective benchmark::benchmark_main)

lightship_binary(heal_benchmark
  SOURCES heal_benchmark.cc
  DEPS lightship_state benchmark::benchmark_main)

lightship_binary(accumulation_benchmark
  SOURCES accumulation_benchmark.cc
  DEPS lightship_client_core lightship_lighthouse benchmark::benchmark_main)

lightship_binary(many_tensors_benchmark
  SOURCES many_tensors_benchmark.cc
  DEPS lightship_client_core lightship_lighthouse benchmark::benchmark_main)

lightship_binary(load_benchmark
  SOURCES load/barrier.cc load/main.cc load/node.cc load/streams.cc load/swarm.cc
  DEPS lightship_client_core lightship_uplink absl::synchronization nlohmann_json::nlohmann_json)

if(LIGHTSHIP_BUILD_TESTS)
  lightship_binary(recovery_benchmark SOURCES recovery_benchmark.cc DEPS lightship_test_job)
endif()
