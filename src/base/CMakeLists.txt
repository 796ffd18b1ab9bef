find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
sapwood_find_archive(SAPWOOD_PCRE2 pcre2-8)

sapwood_library(base Threads::Threads OpenSSL::Crypto ${SAPWOOD_PCRE2})
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS SAPWOOD_VERSION="${PROJECT_VERSION}")
