lightship_library(lightship_state
  SOURCES checksum.cc cursor.cc state_server.cc fetch.cc manifest.cc prefault.cc registry.cc
          staging.cc
  DEPS lightship_collective lightship_net PkgConfig::xxhash)
target_include_directories(lightship_state PUBLIC ${PROJECT_SOURCE_DIR}/client/include)
