# Builds inside Lightship's tree, or copied elsewhere against the installed package.
cmake_minimum_required(VERSION 3.25)
project(fashion_mnist LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(lightship REQUIRED)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
endif()
find_package(CLI11 CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(fashion_mnist checkpoint.cc dataset.cc gzip.cc main.cc model.cc settings.cc)
target_link_libraries(fashion_mnist PRIVATE lightship::client CLI11::CLI11 Eigen3::Eigen ZLIB::ZLIB)
