sapwood_test(server sapwood_server)
