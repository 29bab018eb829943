# The three kinds of target in this project.

function(lightship_defaults target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # GCC 12 reports overlapping copies in std::string that cannot happen (GCC bug 105329).
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    $<$<BOOL:${LIGHTSHIP_WERROR}>:-Werror>)
endfunction()

# lightship_library(NAME SOURCES files... [DEPS targets...]): a private static library.
function(lightship_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS})
  lightship_defaults(${name})
endfunction()

# lightship_binary(NAME SOURCES files... [DEPS targets...]): a program in bin/.
function(lightship_binary name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  lightship_defaults(${name})
endfunction()

# lightship_test(NAME LABEL label SOURCES files... [DEPS targets...] [TIMEOUT seconds])
#
# Labels: unit (no gRPC), in-process (real servers on threads), process (real processes and
# signals) and simulation. The sanitizer presets choose tests by label.
function(lightship_test name)
  cmake_parse_arguments(ARG "" "LABEL;TIMEOUT" "SOURCES;DEPS" ${ARGN})
  if(NOT ARG_TIMEOUT)
    set(ARG_TIMEOUT 120)
  endif()
  lightship_binary(${name} SOURCES ${ARG_SOURCES} DEPS ${ARG_DEPS} GTest::gmock_main)
  # Test bodies take longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  if(ARG_LABEL MATCHES "^(unit|in-process)$")
    add_dependencies(sanitized_tests ${name})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${ARG_LABEL} TIMEOUT ${ARG_TIMEOUT})
endfunction()
