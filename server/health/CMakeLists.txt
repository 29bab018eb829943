lightship_foreign_api(lightship_health_api health.proto)

lightship_library(lightship_health
  SOURCES health_server.cc
  DEPS lightship_health_api lightship_rpc)
