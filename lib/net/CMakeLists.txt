lightship_library(lightship_net
  SOURCES address.cc call.cc credentials.cc fork.cc handshake.cc pending_connections.cc peer.cc resolve.cc
          socket.cc data_port.cc tcp.cc
  DEPS lightship_base absl::cord OpenSSL::Crypto)

# Apart, so that the data plane links no gRPC.
lightship_library(lightship_uplink
  SOURCES dial.cc grpc_fork.cc leader_probe.cc tls_probe.cc uplink.cc
  DEPS lightship_net lightship_grpc OpenSSL::SSL)
