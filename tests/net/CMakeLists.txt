lightship_test(net_test LABEL unit
  SOURCES address_test.cc handshake_test.cc socket_test.cc data_port_test.cc
  DEPS lightship_net lightship_test_support)

lightship_test(dial_schedule_test LABEL unit SOURCES dial_schedule_test.cc DEPS lightship_uplink)
