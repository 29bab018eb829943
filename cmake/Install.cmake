# `cmake --install`: the binary, the public headers, liblightship and the files for find_package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lightship)

install(TARGETS lightship_cli)
install(TARGETS lightship_client EXPORT lightship-targets FILE_SET HEADERS)
install(EXPORT lightship-targets NAMESPACE lightship:: DESTINATION ${package_folder})

write_basic_package_version_file(lightship-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/lightship-config.cmake ${PROJECT_BINARY_DIR}/lightship-config-version.cmake
        DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)
