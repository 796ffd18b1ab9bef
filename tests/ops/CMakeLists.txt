sapwood_test(ops sapwood_ref sapwood_cpu sapwood_cuda)
