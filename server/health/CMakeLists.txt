lightship_foreign_api(lightship_health_api health.proto)

lightship_library(lightship_health
  SOURCES health_server.cc loop_health_service.cc
  DEPS lightship_health_api lightship_rpc)
