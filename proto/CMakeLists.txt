# Messages and gRPC stubs are separate targets, so that the protocol links no gRPC.
set(out ${CMAKE_CURRENT_BINARY_DIR})
set(message_files agent operator quorum record session status)
set(service_files agent operator session status)

foreach(name IN LISTS message_files)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/lightship/v1/${name}.proto)
  list(APPEND messages ${out}/lightship/v1/${name}.pb.cc ${out}/lightship/v1/${name}.pb.h)
endforeach()
foreach(name IN LISTS service_files)
  list(APPEND service_protos ${CMAKE_CURRENT_SOURCE_DIR}/lightship/v1/${name}.proto)
  list(APPEND stubs ${out}/lightship/v1/${name}.grpc.pb.cc ${out}/lightship/v1/${name}.grpc.pb.h)
endforeach()

add_custom_command(OUTPUT ${messages}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${out} ${protos}
  DEPENDS ${protos})
add_custom_command(OUTPUT ${stubs}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out ${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${service_protos}
  DEPENDS ${service_protos})

add_library(lightship_proto STATIC ${messages})
target_include_directories(lightship_proto SYSTEM PUBLIC ${out})
target_link_libraries(lightship_proto PUBLIC protobuf::libprotobuf)

add_library(lightship_grpc STATIC ${stubs})
target_link_libraries(lightship_grpc PUBLIC lightship_proto gRPC::grpc++)
