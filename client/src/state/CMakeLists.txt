lightship_library(lightship_state
  SOURCES arrival.cc catch_up.cc checksum.cc chunk.cc chunk_server.cc chunk_source.cc cursor.cc
          donor.cc donor_link.cc fetcher.cc gpu_state.cc hashing.cc joiner.cc manifest.cc
          registry.cc room.cc staging.cc stream_fetch.cc stream_server.cc sweep.cc transfer.cc
  DEPS lightship_collective lightship_net PkgConfig::xxhash)
target_include_directories(lightship_state PUBLIC ${PROJECT_SOURCE_DIR}/client/include)
