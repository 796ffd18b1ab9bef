sapwood_test(ops sapwood_ref sapwood_cuda)
