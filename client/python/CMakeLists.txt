# The module lightship._native. It is built by pip, or when LIGHTSHIP_PYTHON names an interpreter.

if(NOT SKBUILD)
  set(Python_EXECUTABLE ${LIGHTSHIP_PYTHON})
endif()
# A wheel for 3.12 or later uses the stable ABI. Any other build is for one Python release.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(lightship_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
  NB_DOMAIN lightship
  native/buffer.cc native/gradients.cc native/interpreter.cc native/mailbox.cc native/module.cc
  native/options.cc native/session.cc native/work.cc native/worker.cc)
lightship_defaults(lightship_python)
set_target_properties(lightship_python PROPERTIES OUTPUT_NAME _native)
set_source_files_properties(native/module.cc PROPERTIES
  COMPILE_DEFINITIONS LIGHTSHIP_VERSION="${PROJECT_VERSION}")

# Two shared gRPCs in one process, such as this one and conda's grpcio, bind to each other's unique
# symbols and crash. So the archives come first, and --as-needed drops the shared libraries.
# conda-forge has no archives. There, all share one gRPC, and scripts/wheel makes its copy private.
get_target_property(grpc_file gRPC::grpc++ LOCATION)
cmake_path(GET grpc_file PARENT_PATH grpc_folder)
if(grpc_file MATCHES "[.]so" AND EXISTS ${grpc_folder}/libgrpc++.a)
  foreach(name grpc++ grpc gpr upb address_sorting)
    list(APPEND static_grpc ${grpc_folder}/lib${name}.a)
  endforeach()
endif()
target_link_libraries(lightship_python PRIVATE
  lightship_client_core lightship_uplink lightship_grpc ${static_grpc})
target_link_options(lightship_python PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)

if(SKBUILD)
  install(TARGETS lightship_python LIBRARY DESTINATION lightship COMPONENT python)
  install(TARGETS lightship_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  # Beside the sources, so that PYTHONPATH=client/python is all that it takes to import them.
  set_target_properties(lightship_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/lightship)
endif()
