# Builds inside Lightship's tree, or copied elsewhere against the installed package.
cmake_minimum_required(VERSION 3.25)
project(sharded LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(lightship REQUIRED)
endif()

add_executable(sharded main.cc)
target_link_libraries(sharded PRIVATE lightship::client)
