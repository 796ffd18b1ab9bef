# Both are linked shared: they must follow the system's security updates and certificate store.
find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

sapwood_library(checkpoint sapwood_format CURL::libcurl OpenSSL::Crypto)
# These loops see every weight of a checkpoint, so they are worth vectorizing.
set_source_files_properties(gguf/tensors.cpp schemes/fields.cpp PROPERTIES COMPILE_OPTIONS -O3)
