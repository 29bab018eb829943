set(tools CXX=${CMAKE_CXX_COMPILER} CMAKE_GENERATOR=${CMAKE_GENERATOR}
          CMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE})
add_test(NAME Package.AProgramOutsideTheCheckoutBuildsAndTrains
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test ${PROJECT_BINARY_DIR})
set_tests_properties(Package.AProgramOutsideTheCheckoutBuildsAndTrains PROPERTIES
  LABELS process TIMEOUT 300 ENVIRONMENT "${tools}")

add_test(NAME Package.TheLibraryExportsThePublicApiAndNothingElse
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports_test $<TARGET_FILE:lightship_client>
          $<TARGET_FILE:lightship_client_core> $<TARGET_FILE:lightship_collective>)
set_tests_properties(Package.TheLibraryExportsThePublicApiAndNothingElse PROPERTIES LABELS process)
