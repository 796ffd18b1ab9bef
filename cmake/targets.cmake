# One library for each source folder, one executable for each test folder.

# sapwood_library(NAME DEPENDENCY...) builds every .cpp file under the current folder.
function(sapwood_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(sapwood_${name} STATIC ${sources})
  target_include_directories(sapwood_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(sapwood_${name} PUBLIC ${ARGN})
endfunction()

# sapwood_test(NAME DEPENDENCY...) builds NAME_test from every .cpp file under the current folder.
function(sapwood_test name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # The code under test is optimized; optimizing the tests too would double their build time.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# Sets VARIABLE to the static archive of a system library, so that the binary does not need it.
function(sapwood_find_archive variable name)
  find_library(${variable} lib${name}.a REQUIRED)
endfunction()
