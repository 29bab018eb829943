find_package(CURL 7.80 REQUIRED)

lightship_foreign_api(lightship_etcd_api etcd.proto)

lightship_library(lightship_store
  SOURCES checks.cc etcd_client.cc etcd_store.cc file_store.cc files.cc https_client.cc
          kubernetes_objects.cc kubernetes_store.cc memory_store.cc stamp.cc store.cc sweeper.cc
          uri.cc
  DEPS lightship_etcd_api lightship_net lightship_protocol absl::time CURL::libcurl
       nlohmann_json::nlohmann_json)
