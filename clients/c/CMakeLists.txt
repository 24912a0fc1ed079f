cmake_minimum_required(VERSION 3.16)
project(rgma VERSION 0.1.0 DESCRIPTION "Publish to and query an R-GMA grid" LANGUAGES C)

option(RGMA_EXAMPLES "Build the examples, which requires a C++ compiler" OFF)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(PkgConfig REQUIRED)
# From 7.84, threads may initialise libcurl at the same time.
pkg_check_modules(RGMA_DEPENDENCIES REQUIRED IMPORTED_TARGET libcurl>=7.84 jansson>=2.14)
pkg_search_module(RGMA_MSGPACK REQUIRED IMPORTED_TARGET msgpack-c msgpack>=4.0) # Renamed in 6.0.

add_library(rgma SHARED
  src/columns.c src/consumer.c src/datetime.c src/endpoint.c src/errors.c src/frames.c src/grid.c src/packing.c
  src/producer.c src/queries.c src/retries.c src/rows.c src/servlets.c src/system.c src/transport.c src/values.c)
add_library(rgma::rgma ALIAS rgma)
set_target_properties(rgma PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_definitions(rgma PRIVATE _GNU_SOURCE)
target_include_directories(rgma PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rgma PRIVATE PkgConfig::RGMA_DEPENDENCIES PkgConfig::RGMA_MSGPACK m)

if(RGMA_EXAMPLES)
  enable_language(CXX)
  add_executable(publish examples/publish.c)
  add_executable(alarm examples/alarm.cpp)
  set_target_properties(publish alarm PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF CXX_STANDARD 17 CXX_EXTENSIONS OFF)
  target_link_libraries(publish PRIVATE rgma)
  target_link_libraries(alarm PRIVATE rgma)
endif()

# Relative to the file itself, so that it is valid for any `cmake --install --prefix`.
file(RELATIVE_PATH RGMA_PC_TO_HEADERS ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(rgma.pc.in rgma.pc @ONLY)
write_basic_package_version_file(rgma-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS rgma EXPORT rgma)
install(EXPORT rgma NAMESPACE rgma:: FILE rgma-config.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/rgma)
install(FILES ${PROJECT_BINARY_DIR}/rgma-config-version.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/rgma)
install(FILES include/rgma.h include/rgma.hpp TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/rgma.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
