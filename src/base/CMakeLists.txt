sapwood_library(base Threads::Threads)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS SAPWOOD_VERSION="${PROJECT_VERSION}")
