find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
# Protobuf's own package knows which parts of Abseil it needs. Debian installs none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(Gloo CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# The packages name the target machine's code generators, which this machine cannot run.
if(CMAKE_CROSSCOMPILING)
  foreach(generator protobuf::protoc gRPC::grpc_cpp_plugin)
    string(REGEX REPLACE ".*::" "" name ${generator})
    find_program(LIGHTSHIP_HOST_${name} ${name} REQUIRED NO_CMAKE_FIND_ROOT_PATH)
    set_target_properties(${generator} PROPERTIES
      IMPORTED_CONFIGURATIONS "" IMPORTED_LOCATION ${LIGHTSHIP_HOST_${name}})
  endforeach()
endif()
