sapwood_library(ref sapwood_ops)
