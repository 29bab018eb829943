find_package(benchmark CONFIG REQUIRED)

lightship_binary(collective_benchmark
  SOURCES collective_benchmark.cc
  DEPS lightship_collective benchmark::benchmark_main)

lightship_binary(heal_benchmark
  SOURCES heal_benchmark.cc
  DEPS lightship_state benchmark::benchmark_main)
