lightship_test(protocol_test LABEL unit
  SOURCES blame_test.cc capabilities_test.cc choices_test.cc crowd_test.cc failure_test.cc
          formats_test.cc heal_routes_test.cc leader_search_test.cc ledger_test.cc lighthouse_test.cc
          live_state_test.cc membership_test.cc orders_test.cc pace_test.cc peers_test.cc
          quick_change_test.cc rolling_test.cc secrets_test.cc spares_test.cc speeds_test.cc
          state_hashes_test.cc story.cc
  DEPS lightship_simulator)
target_compile_definitions(protocol_test PRIVATE
  LIGHTSHIP_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
