cmake_minimum_required(VERSION 3.25)
project(sapwood VERSION 0.2.0 LANGUAGES CXX)

option(SAPWOOD_TESTS "Build the tests and benchmarks" ON)

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/cuda.cmake)
include(cmake/targets.cmake)
include(cmake/xgrammar.cmake)

# In dependency order; docs/architecture.md says what each folder holds.
foreach(folder base format step sched ops backend/ref backend/cpu backend/cuda checkpoint layers
               models exec tiers/store tiers text grammar media engine server cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${folder}/CMakeLists.txt)
    add_subdirectory(src/${folder})
  endif()
endforeach()

include(cmake/install.cmake)

if(SAPWOOD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  file(GLOB suites CONFIGURE_DEPENDS tests/*/CMakeLists.txt bench/CMakeLists.txt)
  foreach(suite ${suites})
    cmake_path(GET suite PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endif()
