sapwood_library(format sapwood_base)
