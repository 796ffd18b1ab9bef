find_package(Boost 1.81 CONFIG REQUIRED)
sapwood_library(server sapwood_engine)
target_link_libraries(sapwood_server PRIVATE Boost::headers)

# The binary carries the files of the web page, so that it needs none beside it.
file(GLOB page_files CONFIGURE_DEPENDS page/*.html page/*.css page/*.js page/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
foreach(path IN LISTS page_files)
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND page_rows "{\"${name}\", R\"page(${text})page\"},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.cpp @ONLY CONTENT [[
#include "server/page/files.h"
std::span<const sapwood::PageFile> sapwood::page_files() {
  static constexpr PageFile kFiles[] = {@page_rows@};
  return kFiles;
}
]])
target_sources(sapwood_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp)
