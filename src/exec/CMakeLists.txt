sapwood_library(exec sapwood_layers)
