# With LIGHTSHIP_FUZZ, which scripts/fuzz sets, these are libFuzzer programs that compile just the
# sources that they reach. Otherwise they are tests, which run COUNT seeded inputs.
function(lightship_fuzzer name)
  cmake_parse_arguments(ARG "" "COUNT" "SOURCES;REACHES;DEPS;FUZZ_DEPS" ${ARGN})
  if(LIGHTSHIP_FUZZ)
    list(TRANSFORM ARG_REACHES PREPEND ${PROJECT_SOURCE_DIR}/)
    lightship_binary(${name} SOURCES ${ARG_SOURCES} ${ARG_REACHES} DEPS ${ARG_FUZZ_DEPS})
    target_include_directories(${name} PRIVATE
      ${PROJECT_SOURCE_DIR}/client/include ${PROJECT_SOURCE_DIR}/lib/collective/include)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    return()
  endif()
  lightship_binary(${name} SOURCES ${ARG_SOURCES} seeded_main.cc DEPS ${ARG_DEPS})
  target_compile_options(${name} PRIVATE -O0)
  add_dependencies(sanitized_tests ${name})
  add_dependencies(unit_tests ${name})
  add_test(NAME ${name} COMMAND ${name} ${ARG_COUNT})
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 300)
endfunction()

lightship_fuzzer(data_plane_fuzz COUNT 50000
  SOURCES data_plane_fuzz.cc
  DEPS lightship_collective
  REACHES lib/collective/collective.cc lib/collective/gloo/frame.cc lib/collective/tensor.cc
          lib/net/handshake.cc
  FUZZ_DEPS lightship_base OpenSSL::Crypto)

lightship_fuzzer(link_fuzz COUNT 4000
  SOURCES link_fuzz.cc
  DEPS lightship_net
  REACHES lib/net/connection.cc lib/net/handshake.cc lib/net/slices.cc lib/net/socket.cc
          lib/net/tls_session.cc
  FUZZ_DEPS lightship_base OpenSSL::SSL)

lightship_fuzzer(state_fuzz COUNT 50000
  SOURCES state_fuzz.cc
  DEPS lightship_state
  REACHES client/src/state/checksum.cc client/src/state/manifest.cc client/src/state/staging.cc
          lib/collective/tensor.cc
  FUZZ_DEPS lightship_base PkgConfig::xxhash)

lightship_fuzzer(protocol_fuzz COUNT 2000
  SOURCES protocol_fuzz.cc tamper.cc
  DEPS lightship_protocol
  FUZZ_DEPS lightship_protocol)

if(LIGHTSHIP_FUZZ)
  # Coverage of generated code would only distract the fuzzer.
  target_compile_options(lightship_proto PRIVATE -fno-sanitize=all)
  # The input makes choices and is never compared, so tracing comparisons would only cost time.
  foreach(target protocol_fuzz lightship_protocol)
    target_compile_options(${target} PRIVATE -fno-sanitize-coverage=trace-cmp)
  endforeach()
endif()
