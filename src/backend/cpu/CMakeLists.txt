sapwood_library(cpu sapwood_ref Threads::Threads)

# Kernels say where they fuse a product and a sum, so that rounding does not follow inlining.
target_compile_options(sapwood_cpu PRIVATE -ffp-contract=off)
