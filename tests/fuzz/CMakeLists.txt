# The targets are one library. Every build replays their seeds; scripts/fuzz gives them to libFuzzer.
file(GLOB sources CONFIGURE_DEPENDS targets/*.cpp)
add_library(fuzz_targets STATIC target.cpp ${sources})
target_include_directories(fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(fuzz_targets PUBLIC -O0)
target_link_libraries(fuzz_targets PUBLIC sapwood_server GTest::gtest)

add_executable(fuzz_test replay_test.cpp)
target_link_libraries(fuzz_test PRIVATE fuzz_targets GTest::gtest_main)
add_test(NAME fuzz COMMAND fuzz_test)

# Compiled in every build, though only clang can link it.
add_library(fuzz_driver OBJECT fuzzer.cpp mutator.cpp)
target_link_libraries(fuzz_driver PUBLIC fuzz_targets)

if(SAPWOOD_SANITIZE STREQUAL "address")
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_driver)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
