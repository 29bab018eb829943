add_subdirectory(src/state)
