# A user's project. The test copies it, and the trainer's source, out of the checkout.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(lightship 0.1 REQUIRED)

add_executable(trainer tiny_trainer.cc)
target_link_libraries(trainer PRIVATE lightship::client)
