# find_package(lightship) gives the target lightship::client.

include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/lightship-targets.cmake)
