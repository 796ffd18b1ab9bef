sapwood_library(store sapwood_base)
