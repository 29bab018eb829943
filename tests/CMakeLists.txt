find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# The test programs that the asan preset runs, so that it need build no others.
add_custom_target(sanitized_tests)

add_subdirectory(support)
add_subdirectory(base)
add_subdirectory(net)
add_subdirectory(collective)
add_subdirectory(state)
add_subdirectory(protocol)
add_subdirectory(simulator)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(cases)
add_subdirectory(launcher)
if(LIGHTSHIP_PYTHON)
  add_subdirectory(python)
endif()
# A program built with no sanitizer cannot load a library built with one.
if(NOT LIGHTSHIP_SANITIZE)
  add_subdirectory(package)
endif()
