find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

sapwood_library(base Threads::Threads OpenSSL::Crypto)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS SAPWOOD_VERSION="${PROJECT_VERSION}")
