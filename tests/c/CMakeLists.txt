# Test programs, built against the installed library like an application.
cmake_minimum_required(VERSION 3.16)
project(rgma_tests LANGUAGES C CXX)
find_package(rgma 0.1 REQUIRED)

add_executable(driver driver.c)
add_executable(checks checks.c)
add_executable(wrapper wrapper.cpp)
set_target_properties(driver checks wrapper PROPERTIES C_STANDARD 99 CXX_STANDARD 17 CXX_EXTENSIONS OFF)
foreach(program driver checks wrapper)
  target_link_libraries(${program} PRIVATE rgma::rgma)
endforeach()
