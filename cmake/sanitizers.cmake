# Instruments the build for scripts/sanitize and scripts/fuzz.

set(SAPWOOD_SANITIZE OFF CACHE STRING "address (with UBSan and libFuzzer's coverage), thread or OFF")
if(NOT SAPWOOD_SANITIZE)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "SAPWOOD_SANITIZE needs clang; scripts/sanitize chooses it")
endif()

if(SAPWOOD_SANITIZE STREQUAL "address")
  # The standard library checks its own bounds, which also catches what stays inside an allocation.
  set(instrumentation
    -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function
    -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
    -fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/unchecked.txt
    -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_LIST_DIR}/uncovered.txt)
elseif(SAPWOOD_SANITIZE STREQUAL "thread")
  set(instrumentation -fsanitize=thread)
else()
  message(FATAL_ERROR "SAPWOOD_SANITIZE is address, thread or OFF, not ${SAPWOOD_SANITIZE}")
endif()
list(JOIN instrumentation " " instrumentation)

# Unoptimized, so that no faulty access is optimized away, and so that it builds sooner.
set(CMAKE_CXX_FLAGS_RELEASE "${instrumentation} -gline-tables-only -Wno-unknown-warning-option")
# The sanitizers' C++ runtime replaces `operator new`, as grammar/budget.cpp does. clang 19 leaves it
# out only when it links as for C.
add_link_options(--driver-mode=gcc)
set(CMAKE_CXX_STANDARD_LIBRARIES "-lstdc++ -lm")

# Instrumented, XGrammar would spend its budget of time on ordinary schemas. The CPU's kernels need
# g++ and its optimizer. Both are built as in a release.
function(sapwood_leave_uninstrumented)
  target_compile_options(xgrammar PRIVATE -fno-sanitize=all -U_GLIBCXX_ASSERTIONS)

  file(GLOB kernels ${PROJECT_SOURCE_DIR}/src/backend/cpu/isa/*.cpp)
  get_target_property(sources sapwood_cpu SOURCES)
  list(REMOVE_ITEM sources ${kernels})
  set_target_properties(sapwood_cpu PROPERTIES SOURCES "${sources}")
  foreach(kernel ${kernels})
    cmake_path(GET kernel STEM name)
    add_custom_command(OUTPUT ${name}.o DEPENDS ${kernel} DEPFILE ${name}.d
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} g++ -std=c++20 -O2 -DNDEBUG -ffp-contract=off
              -I${PROJECT_SOURCE_DIR}/src -MD -MF ${name}.d -o ${name}.o -c ${kernel})
    list(APPEND objects ${PROJECT_BINARY_DIR}/${name}.o)
  endforeach()
  add_library(sapwood_kernels STATIC ${objects})
  set_target_properties(sapwood_kernels PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(sapwood_cpu PUBLIC sapwood_kernels)
endfunction()
cmake_language(DEFER CALL sapwood_leave_uninstrumented)
