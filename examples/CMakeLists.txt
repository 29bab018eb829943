add_subdirectory(fashion_mnist)
add_subdirectory(sharded)
