lightship_library(lightship_net
  SOURCES address.cc advertise.cc background_connect.cc connect.cc connection.cc credentials.cc
          data_port.cc flow_tuner.cc fork.cc handshake.cc link_spreader.cc local_datagrams.cc
          peer.cc pending_connections.cc resolve.cc slices.cc socket.cc striped_link.cc tcp.cc
          tls_session.cc
  DEPS lightship_base absl::cord OpenSSL::SSL)

# Apart, so that the data plane links no gRPC.
lightship_library(lightship_uplink
  SOURCES dial.cc dial_schedule.cc dialer.cc grpc_fork.cc leader_probe.cc name_cache.cc
          tls_probe.cc uplink.cc
  DEPS lightship_net lightship_protocol lightship_grpc)
