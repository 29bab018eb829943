add_subdirectory(base)
add_subdirectory(protocol)
add_subdirectory(net)
add_subdirectory(collective)
