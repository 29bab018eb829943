lightship_test(net_test LABEL unit
  SOURCES address_test.cc handshake_test.cc socket_test.cc data_port_test.cc encrypted_test.cc
          flow_tuner_test.cc striped_link_test.cc
  DEPS lightship_net lightship_test_support)

lightship_test(dial_schedule_test LABEL unit SOURCES dial_schedule_test.cc DEPS lightship_uplink)

# A program of its own, because it moves into other namespaces.
lightship_test(advertise_test LABEL process
  SOURCES advertise_test.cc
  DEPS lightship_net lightship_test_support)
