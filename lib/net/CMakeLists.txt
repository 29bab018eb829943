lightship_library(lightship_net
  SOURCES address.cc advertise.cc connect.cc credentials.cc data_port.cc fork.cc handshake.cc
          local_datagrams.cc peer.cc pending_connections.cc resolve.cc socket.cc tcp.cc
  DEPS lightship_base absl::cord OpenSSL::Crypto)

# Apart, so that the data plane links no gRPC.
lightship_library(lightship_uplink
  SOURCES dial.cc dial_schedule.cc dialer.cc grpc_fork.cc leader_probe.cc name_cache.cc
          tls_probe.cc uplink.cc
  DEPS lightship_net lightship_protocol lightship_grpc OpenSSL::SSL)
