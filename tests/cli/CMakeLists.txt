sapwood_test(cli sapwood_cli)
