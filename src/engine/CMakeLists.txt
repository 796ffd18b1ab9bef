sapwood_library(engine sapwood_sched sapwood_exec sapwood_models sapwood_checkpoint sapwood_text
                sapwood_grammar sapwood_media sapwood_tiers sapwood_ref sapwood_cpu sapwood_cuda)
