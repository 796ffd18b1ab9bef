# Builds XGrammar from source. Its own CMakeLists.txt insists on Python bindings and link-time
# optimization.

include(${CMAKE_CURRENT_LIST_DIR}/fetch_xgrammar.cmake)
set(SAPWOOD_XGRAMMAR ${fetched_xgrammar} CACHE PATH "XGrammar's source")
if(SAPWOOD_XGRAMMAR STREQUAL fetched_xgrammar)
  sapwood_fetch_xgrammar()
endif()
if(NOT EXISTS ${SAPWOOD_XGRAMMAR}/include/xgrammar/xgrammar.h)
  message(FATAL_ERROR "${SAPWOOD_XGRAMMAR} does not hold XGrammar")
endif()

file(GLOB_RECURSE sources ${SAPWOOD_XGRAMMAR}/cpp/*.cc)
list(FILTER sources EXCLUDE REGEX "/tvm_ffi/")
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${SAPWOOD_XGRAMMAR}/include ${SAPWOOD_XGRAMMAR}/3rdparty/dlpack/include
  PRIVATE ${SAPWOOD_XGRAMMAR}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_link_libraries(xgrammar PRIVATE Threads::Threads)

# What runs for each token is optimized in full. The rest builds sooner at -O1.
target_compile_options(xgrammar PRIVATE -w -O1)
set_source_files_properties(${SAPWOOD_XGRAMMAR}/cpp/earley_parser.cc
  ${SAPWOOD_XGRAMMAR}/cpp/grammar_matcher.cc PROPERTIES COMPILE_OPTIONS -O2)
