# The kinds of target in this project.

function(lightship_defaults target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # GCC 12 reports overlapping copies in std::string that cannot happen (GCC bug 105329), and
  # takes the files of a unity build for headers.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized -Wno-subobject-linkage>
    $<$<BOOL:${LIGHTSHIP_WERROR}>:-Werror>)
  # Most of a file's time goes on the headers of gRPC, Protobuf and GoogleTest, so several files are
  # compiled as one. Names in anonymous namespaces must therefore differ within a target.
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${LIGHTSHIP_UNITY} UNITY_BUILD_BATCH_SIZE 12)
endfunction()

# lightship_library(NAME SOURCES files... [DEPS targets...]): a private static library.
function(lightship_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS})
  lightship_defaults(${name})
endfunction()

# lightship_test_library: the same for helpers of tests, which take longer to optimise than to run.
function(lightship_test_library name)
  lightship_library(${name} ${ARGN})
  target_compile_options(${name} PRIVATE -O0)
endfunction()

# lightship_foreign_api(NAME FILE): messages and stubs for another project's gRPC API. The headers
# are included by their path, as in "server/store/etcd.pb.h".
function(lightship_foreign_api name file)
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  string(REGEX REPLACE "[.]proto$" "" stem ${out}/${path})
  set(generated ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
  add_custom_command(OUTPUT ${generated}
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${out} --grpc_out ${out}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${PROJECT_SOURCE_DIR}/${path}
    DEPENDS ${file})
  add_library(${name} STATIC ${generated})
  target_include_directories(${name} SYSTEM PUBLIC ${out})
  target_compile_options(${name} PRIVATE -O1)  # None of these is on a step's path.
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

# lightship_binary(NAME SOURCES files... [DEPS targets...]): a program in bin/.
function(lightship_binary name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS})
  lightship_defaults(${name})
endfunction()

# lightship_test(NAME LABEL label SOURCES files... [DEPS targets...] [TIMEOUT seconds] [ONE_PROCESS])
#
# Labels: unit (no gRPC), in-process (real servers on threads), process (real processes and
# signals) and simulation. The sanitizer presets choose tests by label. Each test runs in a process
# of its own, unless they share a server that is slow to start and so ask for ONE_PROCESS.
function(lightship_test name)
  cmake_parse_arguments(ARG "ONE_PROCESS" "LABEL;TIMEOUT" "SOURCES;DEPS" ${ARGN})
  if(NOT ARG_TIMEOUT)
    set(ARG_TIMEOUT 120)
  endif()
  lightship_binary(${name} SOURCES ${ARG_SOURCES} DEPS ${ARG_DEPS} GTest::gmock_main)
  # Test bodies take longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  if(ARG_LABEL STREQUAL unit)
    add_dependencies(unit_tests ${name})
  endif()
  if(ARG_LABEL MATCHES "^(unit|in-process)$")
    add_dependencies(sanitized_tests ${name})
  endif()
  if(ARG_ONE_PROCESS)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS ${ARG_LABEL} TIMEOUT ${ARG_TIMEOUT})
    return()
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES LABELS ${ARG_LABEL} TIMEOUT ${ARG_TIMEOUT})
endfunction()
