# liblightship: all the private libraries in one shared library, which exports only the public API.

include(GNUInstallDirs)

file(GLOB public_headers CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/client/include/lightship/*.h
     ${PROJECT_SOURCE_DIR}/lib/collective/include/lightship/*.h)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)

# These two define the public API, so they go in whole, and pull in what they need of the rest.
add_library(lightship_client SHARED
  $<TARGET_OBJECTS:lightship_client_core> $<TARGET_OBJECTS:lightship_collective>)
add_library(lightship::client ALIAS lightship_client)
target_sources(lightship_client INTERFACE FILE_SET HEADERS
  BASE_DIRS ${PROJECT_SOURCE_DIR}/client/include ${PROJECT_SOURCE_DIR}/lib/collective/include
  FILES ${public_headers})
target_compile_features(lightship_client PUBLIC cxx_std_20)
target_link_libraries(lightship_client
  PUBLIC absl::status absl::statusor absl::time
  PRIVATE lightship_client_core)
target_link_options(lightship_client PRIVATE
  LINKER:--version-script=${exports} LINKER:--no-undefined LINKER:--as-needed)
# Source keeps compiling with every later release, but a binary must be linked again for a minor one.
set_target_properties(lightship_client PROPERTIES
  OUTPUT_NAME lightship
  EXPORT_NAME client
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${exports})
