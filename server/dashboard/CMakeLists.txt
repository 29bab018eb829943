pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd gnutls)

lightship_library(lightship_http
  SOURCES http_server.cc
  DEPS lightship_rpc PkgConfig::microhttpd)

# The page's files go into the program as they are.
set(assets "")
foreach(name index.html dashboard.css charts.js dashboard.js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS assets/${name})
  file(READ assets/${name} text)
  string(APPEND assets "{\"/${name}\", R\"asset(${text})asset\"},\n")
endforeach()
file(CONFIGURE OUTPUT dashboard_assets.inc CONTENT "@assets@" @ONLY)

lightship_library(lightship_dashboard
  SOURCES dashboard.cc timeline_json.cc
  DEPS lightship_http lightship_monitor nlohmann_json::nlohmann_json)
target_include_directories(lightship_dashboard PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
