sapwood_library(sched sapwood_step)
